"""Read the status and headers of the HTTP response that an error carries, wherever its library keeps it."""

from collections.abc import Iterator

from celery_resilient.classify.attributes import is_a, read

_RESPONSE_PATHS = (
    ("response",),
    ("response", "ResponseMetadata"),
    ("resp",),
    ("http_response",),
    ("meta",),
    (),  # the error itself
)
_STATUS_NAMES = (
    "status_code",
    "HTTPStatusCode",
    "http_status",
    "http_status_code",
    "http_code",
    "response_code",
    "status",
)
_HEADER_NAMES = ("headers", "HTTPHeaders", "response_headers", "http_headers")


def status_of(error: BaseException) -> int | None:
    for value in _status_candidates(error):
        status = int(value) if isinstance(value, str) and len(value) == 3 and value.isdecimal() else value
        if isinstance(status, int) and 100 <= status <= 599:
            return int(status)
    return None


def _status_candidates(error: BaseException) -> Iterator[object]:
    for path in _RESPONSE_PATHS:
        response = read(error, *path)
        for name in _STATUS_NAMES:
            # A web framework's base error has 500 on its class: a status to send, not one that was received.
            if read(type(response), name) != 500:
                yield read(response, name)
    # Other protocols have three-digit codes too, with other meanings.
    if "http" in type(error).__name__.lower() or read(error, "headers") is not None:
        yield from (read(error, "code"), read(error, "errcode"))


def headers_of(error: BaseException) -> dict[str, str]:
    """Return the response's headers under lower-case names, or nothing if they cannot be read."""
    candidates = [read(error, *path, name) for path in _RESPONSE_PATHS for name in _HEADER_NAMES]
    # httplib2's response is itself the dict of headers.
    for headers in (*candidates, read(error, "resp")):
        if headers is not None:
            try:
                pairs = headers if is_a(headers, list) else headers.items()
                return {name.lower(): str(value).strip() for name, value in pairs}
            except Exception:
                continue
    return {}
