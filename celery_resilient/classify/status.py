"""Verdicts from an HTTP response, shared by every library that speaks HTTP."""

from celery_resilient.classify.response import headers_of, status_of
from celery_resilient.classify.retry_after import requested_wait
from celery_resilient.classify.rules import PERMANENT, TRANSIENT, Ruling

_TRANSIENT = frozenset({408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524, 529})
# Refusals that a server can mark as passing. Caches put Retry-After on other statuses without meaning it.
_TRANSIENT_WITH_A_WAIT = frozenset({403, 409, 413, 423})


def by_status(status: int, also_transient: bool = False) -> Ruling:
    return (TRANSIENT if also_transient or status in _TRANSIENT else PERMANENT).about(f"HTTP {status}")


def by_response(error: BaseException) -> Ruling | None:
    status = status_of(error)
    if status is None:
        return None
    # Only whether a wait is named matters here, so any `now` will do.
    if status in _TRANSIENT_WITH_A_WAIT and requested_wait(status, headers_of(error), now=0):
        return TRANSIENT.about(f"HTTP {status} with a time to come back")
    return by_status(status)


def by_hint(error: BaseException, header: str) -> Ruling | None:
    """Obey a header in which the server says "true" or "false" to a retry."""
    hint = headers_of(error).get(header, "").lower()
    ruling = {"true": TRANSIENT, "false": PERMANENT}.get(hint)
    return ruling.about(f"HTTP {status_of(error)} with {header}: {hint}") if ruling else None


def by_api_status(error: BaseException) -> Ruling | None:
    """For the APIs whose own clients also retry a conflict and every 5xx."""
    status = status_of(error)
    return None if status is None else by_status(status, also_transient=status == 409 or status >= 500)
