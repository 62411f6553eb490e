"""Sockets, DNS and TLS."""

import errno
import socket
import traceback

from celery_resilient.classify.reading import read
from celery_resilient.classify.rules import PERMANENT, TIMEOUT, TRANSIENT, Family, Ruling

_UNREACHABLE = frozenset(
    {
        errno.ENETDOWN,
        errno.ENETUNREACH,
        errno.ENETRESET,
        errno.EHOSTDOWN,
        errno.EHOSTUNREACH,
        errno.EADDRNOTAVAIL,
    }
)
_CONNECTING = frozenset({("socket", "create_connection"), ("ssl", "do_handshake")})


def _by_errno(error: BaseException) -> Ruling | None:
    # Subclasses in other modules, such as the DNS and TLS errors, number their errors differently.
    number = read(error, "errno") if type(error) is OSError else None
    return TRANSIENT.about(errno.errorcode[number]) if number in _UNREACHABLE else None


def _dns(error: BaseException) -> Ruling | None:
    return TRANSIENT.about("EAI_AGAIN") if read(error, "errno") == socket.EAI_AGAIN else None


def _timeout(error: BaseException) -> Ruling:
    """Only the place where it was raised tells a connect timeout from an unanswered call."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _CONNECTING:
            return TRANSIENT.about("TimeoutError while connecting")
    return TIMEOUT


FAMILIES = (
    Family(
        "socket",
        ("builtins",),
        {"ConnectionError": TRANSIENT, "TimeoutError": _timeout, "OSError": _by_errno},
    ),
    Family("socket", ("socket",), {"gaierror": _dns}),
    Family(
        "ssl",
        ("ssl",),
        {"SSLCertVerificationError": PERMANENT, "SSLEOFError": TRANSIENT, "SSLZeroReturnError": TRANSIENT},
    ),
)
