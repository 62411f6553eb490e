"""Sockets, DNS and TLS."""

import errno
import socket
import traceback

from celery_resilient.classify.attributes import read
from celery_resilient.classify.rules import PERMANENT, TIMEOUT, TRANSIENT, Family, Match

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


def _by_errno(error: BaseException) -> Match | None:
    # Subclasses in other modules, such as the DNS and TLS errors, number their errors differently.
    number = read(error, "errno") if type(error) is OSError else None
    return TRANSIENT.with_subject(errno.errorcode[number]) if number in _UNREACHABLE else None


def _dns(error: BaseException) -> Match | None:
    return TRANSIENT.with_subject("EAI_AGAIN") if read(error, "errno") == socket.EAI_AGAIN else None


def _timeout(error: BaseException) -> Match:
    """Tell a connect timeout from a read timeout by the traceback, since they share a class."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _CONNECTING:
            return TRANSIENT.with_subject("TimeoutError while connecting")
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
