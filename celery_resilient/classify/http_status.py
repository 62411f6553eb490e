"""Classify an error by its HTTP response. All rules for HTTP clients share these functions."""

from celery_resilient.classify.http_response import headers_of, status_of
from celery_resilient.classify.retry_after import requested_wait
from celery_resilient.classify.rules import PERMANENT, TRANSIENT, Match

_TRANSIENT = frozenset({408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524, 529})
# Transient only if the response names a wait. On other statuses a cache may have added Retry-After.
_TRANSIENT_WITH_A_WAIT = frozenset({403, 409, 413, 423})


def by_status(status: int, also_transient: bool = False) -> Match:
    return (TRANSIENT if also_transient or status in _TRANSIENT else PERMANENT).with_subject(f"HTTP {status}")


def by_response(error: BaseException) -> Match | None:
    status = status_of(error)
    if status is None:
        return None
    # Only whether a wait is named matters here, so any `now` will do.
    if status in _TRANSIENT_WITH_A_WAIT and requested_wait(status, headers_of(error), now=0) is not None:
        return TRANSIENT.with_subject(f"HTTP {status} with a time to retry")
    return by_status(status)


def by_hint(error: BaseException, header: str) -> Match | None:
    """Obey a header in which the server says "true" or "false" to a retry."""
    hint = headers_of(error).get(header, "").lower()
    match = {"true": TRANSIENT, "false": PERMANENT}.get(hint)
    return match.with_subject(f"HTTP {status_of(error)} with {header}: {hint}") if match else None


def by_api_status(error: BaseException) -> Match | None:
    """Match by status, with 409 and every 5xx transient too, as some vendors' own clients treat them."""
    status = status_of(error)
    return None if status is None else by_status(status, also_transient=status == 409 or status >= 500)
