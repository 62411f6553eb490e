"""Find the HTTP response that an error carries, wherever its library keeps it."""

from celery_resilient.classify.reading import read

_STATUS_PATHS = (
    ("response", "status_code"),
    ("response", "ResponseMetadata", "HTTPStatusCode"),
    ("http_status",),
    ("status",),
)
_HEADER_PATHS = (("response", "headers"), ("response", "ResponseMetadata", "HTTPHeaders"), ("headers",))


def status_of(error: BaseException) -> int | None:
    for path in _STATUS_PATHS:
        status = read(error, *path)
        if isinstance(status, int) and 100 <= status <= 599:
            return int(status)
    return None


def headers_of(error: BaseException) -> dict[str, str]:
    """Return the response's headers under lower-case names, or nothing if they cannot be read."""
    for path in _HEADER_PATHS:
        if (headers := read(error, *path)) is not None:
            try:
                return {name.lower(): str(value).strip() for name, value in headers.items()}
            except Exception:
                continue
    return {}
