"""Between the core's epoch seconds and the datetimes that the project's database takes."""

from datetime import UTC, datetime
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
    return aware if settings.USE_TZ else timezone.make_naive(aware, timezone.get_default_timezone())


@overload
def epoch(when: datetime) -> float: ...
@overload
def epoch(when: datetime | None) -> float | None: ...
def epoch(when: datetime | None) -> float | None:
    if when is None:
        return None
    return (when if when.tzinfo else when.replace(tzinfo=timezone.get_default_timezone())).timestamp()


def now(plus: float = 0) -> datetime:
    return moment(clock.now() + plus)
