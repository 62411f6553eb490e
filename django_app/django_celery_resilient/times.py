"""Converting between the core's epoch seconds and the datetimes that the project's database takes.

Without `USE_TZ` those are local times, and when the clocks go back, one hour of them comes twice. The
ledger's times then run through that hour once, at half speed, which keeps them distinct and in order.
"""

from bisect import bisect_left
from datetime import UTC, datetime, timedelta
from typing import overload

from django.conf import settings
from django.utils import timezone

from celery_resilient.core import clock

_LATEST = datetime(9000, 1, 1, tzinfo=UTC).timestamp()
"""Later times, such as `datetime.max`, would overflow in some time zone."""


@overload
def moment(epoch: float) -> datetime: ...
@overload
def moment(epoch: float | None) -> datetime | None: ...
def moment(epoch: float | None) -> datetime | None:
    if epoch is None:
        return None
    aware = datetime.fromtimestamp(min(max(epoch, 0), _LATEST), UTC)
    if settings.USE_TZ:
        return aware
    local = aware.astimezone(timezone.get_default_timezone())
    if start := _start_of_repeat(local):
        local = start + (aware - start.astimezone(UTC)) / 2
    return local.replace(tzinfo=None)


@overload
def epoch(when: datetime) -> float: ...
@overload
def epoch(when: datetime | None) -> float | None: ...
def epoch(when: datetime | None) -> float | None:
    if when is None:
        return None
    if when.tzinfo:
        return when.timestamp()
    local = when.replace(tzinfo=timezone.get_default_timezone())
    if start := _start_of_repeat(local):
        return start.timestamp() + 2 * (local - start).total_seconds()
    return local.timestamp()


def now(plus: float = 0) -> datetime:
    return moment(clock.now() + plus)


def _start_of_repeat(local: datetime) -> datetime | None:
    """If the local time comes twice, the first instant of the stretch that does."""
    if (length := _repeated_for(local)) <= 0:
        return None
    before = local.replace(microsecond=0, fold=0) - timedelta(seconds=length)
    into = bisect_left(range(length), True, key=lambda at: _repeated_for(before + timedelta(seconds=at)) > 0)
    return before + timedelta(seconds=into)


def _repeated_for(local: datetime) -> int:
    """The seconds between the first and the second time that the clocks show it."""
    return round(local.replace(fold=1).timestamp() - local.replace(fold=0).timestamp())
