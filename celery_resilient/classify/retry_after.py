"""Read how long a server asked the client to wait before a retry."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta, timezone
from email.utils import parsedate_tz

from celery_resilient.classify.attributes import is_a, read
from celery_resilient.classify.http_response import headers_of, status_of
from celery_resilient.core.durations import LONGEST
from celery_resilient.errors import TransientError

MAX_WAIT = timedelta(hours=24).total_seconds()

# Stricter than float(), which also takes "nan", "inf", "-1" and "1_0".
_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+")
# Some services put a number of seconds in x-ratelimit-reset; this is far above any of those.
_EARLIEST_EPOCH = 1e9


def retry_after(chain: Iterable[BaseException], now: float) -> float | None:
    """Return the wait named by the outermost error that names one."""
    for error in chain:
        own = read(error, "retry_after") if is_a(error, TransientError) else None
        if isinstance(own, int | float) and 0 <= own <= LONGEST:
            return float(own)
        headers = headers_of(error)
        from_headers = requested_wait(status_of(error), headers, now) if headers else None
        wait = wait_attribute(error) if from_headers is None else from_headers
        if wait is not None:
            return min(max(wait, 0.0), MAX_WAIT)
    return None


def wait_attribute(error: BaseException) -> float | None:
    """Return the seconds in the `retry_after` attribute that many clients put on a rate-limit error."""
    wait = read(error, "retry_after")
    if isinstance(wait, timedelta):
        return wait.total_seconds()
    return _number(str(wait)) if isinstance(wait, int | float | str) else None


def requested_wait(status: int | None, headers: Mapping[str, str], now: float) -> float | None:
    """Return the seconds in the most precise valid header. A time in the past gives a negative wait."""
    for name, per_second in (("retry-after-ms", 1000), ("x-amz-retry-after", 1000), ("retry-after", 1)):
        if (number := _number(headers.get(name))) is not None:
            return number / per_second
    moment = _http_date(headers.get("retry-after")) or _rate_limit_reset(status, headers)
    return None if moment is None else moment - now


def _number(text: str | None) -> float | None:
    return float(text) if text and _NUMBER.fullmatch(text) else None


def _http_date(text: str | None) -> float | None:
    try:
        fields = parsedate_tz(text[:100]) if text else None
        if fields is None:
            return None
        # The asctime form names no zone, and means GMT.
        return datetime(*fields[:6], tzinfo=timezone(timedelta(seconds=fields[9] or 0))).timestamp()
    except (ValueError, OverflowError, IndexError):
        return None


def _rate_limit_reset(status: int | None, headers: Mapping[str, str]) -> float | None:
    # GitHub sends the reset time with every response, a real "forbidden" included.
    remaining = headers.get("x-ratelimit-remaining", "0" if status == 429 else None)
    if status not in (403, 429) or remaining != "0":
        return None
    reset = _number(headers.get("x-ratelimit-reset"))
    return reset if reset is not None and reset >= _EARLIEST_EPOCH else None
