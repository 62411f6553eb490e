"""General HTTP clients."""

import re

from celery_resilient.classify.attributes import message_contains, read
from celery_resilient.classify.http_status import by_response, by_status
from celery_resilient.classify.rules import (
    CONNECTION_FAILED,
    NEVER_CONNECTED,
    PERMANENT,
    TIMEOUT,
    TRANSIENT,
    Family,
    Match,
    Rule,
)


def _retries_exhausted(error: BaseException) -> Match | None:
    """Read the status from the message, because urllib3 drops the response when its retries run out."""
    if match := re.match(r"too many (\d{3}) ", str(error)):
        return by_status(int(match[1]))
    return PERMANENT if message_contains(error, "redirects") else None


def _urllib(error: BaseException) -> Match | None:
    """Match a `URLError`. urllib raises it only for failures before the request is fully sent."""
    reason = read(error, "reason")
    if isinstance(reason, str):
        return PERMANENT if reason.startswith(("unknown url type", "no host given")) else None
    return PERMANENT if isinstance(reason, FileNotFoundError) else NEVER_CONNECTED


def _tornado_timeout(error: BaseException) -> Match:
    unsent = message_contains(error, "while connecting", "in request queue", "during tls handshake")
    return TRANSIENT if unsent else TIMEOUT


_REQUESTS: dict[str, Rule] = {
    "HTTPError": by_response,
    "ConnectTimeout": TRANSIENT,
    "Timeout": TIMEOUT,
    **dict.fromkeys(("ConnectionError", "ChunkedEncodingError"), CONNECTION_FAILED),
    **dict.fromkeys(
        ("InvalidURL", "InvalidSchema", "MissingSchema", "InvalidHeader", "URLRequired", "TooManyRedirects"),
        PERMANENT,
    ),
}
_URLLIB3: dict[str, Rule] = {
    "ResponseError": _retries_exhausted,
    "ReadTimeoutError": TIMEOUT,
    "LocationValueError": PERMANENT,
    "ProxyError": NEVER_CONNECTED,
    **dict.fromkeys(("ConnectTimeoutError", "NewConnectionError", "EmptyPoolError"), TRANSIENT),
    **dict.fromkeys(("ProtocolError", "SSLError"), CONNECTION_FAILED),
}
_HTTPX: dict[str, Rule] = {
    "HTTPStatusError": by_response,
    "TimeoutException": TIMEOUT,
    **dict.fromkeys(("ConnectTimeout", "PoolTimeout"), TRANSIENT),
    **dict.fromkeys(("ConnectError", "ProxyError"), NEVER_CONNECTED),
    **dict.fromkeys(("NetworkError", "RemoteProtocolError"), CONNECTION_FAILED),
    **dict.fromkeys(
        ("LocalProtocolError", "UnsupportedProtocol", "InvalidURL", "TooManyRedirects"), PERMANENT
    ),
}
_AIOHTTP: dict[str, Rule] = {
    "ClientResponseError": by_response,
    "ConnectionTimeoutError": TRANSIENT,
    "ServerTimeoutError": TIMEOUT,
    "ClientConnectorError": NEVER_CONNECTED,
    **dict.fromkeys(("ClientConnectionError", "ClientPayloadError"), CONNECTION_FAILED),
    **dict.fromkeys(
        (
            "ClientConnectorCertificateError",
            "ServerFingerprintMismatch",
            "InvalidURL",
            "NonHttpUrlClientError",
            "TooManyRedirects",
        ),
        PERMANENT,
    ),
}
# Tornado gives the status 599 to a request that got no response.
_TORNADO: dict[str, Rule] = {"HTTPTimeoutError": _tornado_timeout, "HTTPStreamClosedError": CONNECTION_FAILED}

FAMILIES = (
    Family("requests", ("requests",), _REQUESTS),
    Family("urllib3", ("urllib3",), _URLLIB3),
    Family("httpx", ("httpx", "httpcore"), _HTTPX),
    Family("httpx2", ("httpx2", "httpcore2"), _HTTPX),
    Family("aiohttp", ("aiohttp",), _AIOHTTP),
    Family("Tornado", ("tornado",), _TORNADO),
    Family(
        "urllib",
        ("urllib",),
        {"HTTPError": by_response, "URLError": _urllib, "ContentTooShortError": TRANSIENT},
    ),
    Family(
        "http.client",
        ("http.client",),
        {"IncompleteRead": TRANSIENT, "BadStatusLine": TRANSIENT, "InvalidURL": PERMANENT},
    ),
)
