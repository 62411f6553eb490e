"""PycURL, alone or under Tornado. One class stands for all of libcurl's error codes."""

import re

from celery_resilient.classify.attributes import message_contains, message_of, read
from celery_resilient.classify.http_status import by_status
from celery_resilient.classify.rules import PERMANENT, TIMEOUT, TRANSIENT, Family, Match

_CODES = {
    1: PERMANENT,  # an unknown scheme
    3: PERMANENT,  # a malformed URL
    5: TRANSIENT,  # the proxy's name did not resolve
    6: TRANSIENT,  # the host's name did not resolve
    7: TRANSIENT,  # no connection
    16: TRANSIENT,  # an HTTP/2 connection broke
    18: TRANSIENT,  # the body was cut off
    35: TRANSIENT,  # the TLS handshake broke
    47: PERMANENT,  # too many redirects
    52: TRANSIENT,  # the server hung up without an answer
    55: TRANSIENT,  # the connection broke in sending
    56: TRANSIENT,  # the connection broke in receiving
    60: PERMANENT,  # a failed certificate
    67: PERMANENT,  # a refused login
    92: TRANSIENT,  # an HTTP/2 stream was reset
    95: TRANSIENT,  # an HTTP/3 connection broke
    96: TRANSIENT,  # no QUIC connection
}
_TIMED_OUT = 28
_WHILE_CONNECTING = ("resolving timed out", "connection time", "failed to connect")


def _by_code(error: BaseException, code: object) -> Match | None:
    # With FAILONERROR, the status is only in the message.
    if status := re.search(r"The requested URL returned error: (\d{3})", message_of(error)):
        return by_status(int(status[1]))
    if code == _TIMED_OUT:
        match: Match | None = TRANSIENT if message_contains(error, *_WHILE_CONNECTING) else TIMEOUT
    else:
        match = _CODES.get(code) if isinstance(code, int) else None
    return match and match.with_subject(f"curl error {code}")


FAMILIES = (
    Family("curl", ("pycurl",), {"error": lambda error: _by_code(error, read(error, "args", 0))}),
    Family("curl", ("tornado",), {"CurlError": lambda error: _by_code(error, read(error, "errno"))}),
)
