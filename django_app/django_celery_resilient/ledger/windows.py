"""The rate limiter's sliding windows, which the whole fleet shares.

They keep every rate: a policy's, a tenant's, `release_per_second`, a breaker's ramp and a batch's.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from celery_resilient.core import clock
from celery_resilient.core.rates import Rate, Window
from celery_resilient.core.text import digest
from django_celery_resilient import times
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import BATCH, Row, Session
from django_celery_resilient.models import RateWindow

_ROUNDING = 0.000001


class Windows(dict[str, Window]):
    """The windows of one owner, by key. Whoever saves them must hold a lock on that owner."""

    def __init__(self, db: Session, owner: str, now: float) -> None:
        self._db, self._owner, self._now = db, owner, now

    def load(self, keys: list[str], rate: Rate) -> None:
        ids = [digest(self._owner, key) for key in keys]
        among = self._db.among(ids)
        sql = f'SELECT "id", "starts" FROM "resilient_rate_window" WHERE "id" {among.sql}'
        stored = dict(self._db.execute_often(sql, among.params).fetchall())
        for key, window_id in zip(keys, ids, strict=True):
            self[key] = Window(rate, json.loads(stored.get(window_id, "[]")), self._now)

    def save(self) -> None:
        rows = [
            {
                "id": digest(self._owner, key),
                "starts": json.dumps(self[key].entries),
                "empty_at": self._db.time(self[key].empty_at),
            }
            for key in sorted(key for key, window in self.items() if window.has_changed)
        ]
        self._db.overwrite([Row(RateWindow, row, unique=("id",)) for row in rows])


@contextmanager
def pacing(db: Session, owner: str, rate: Rate) -> Iterator[Window]:
    """The window of a breaker or a batch whose row is locked. It is saved when the block ends."""
    # The owner's timer is set to the time at which the window opens, and the database may round it down.
    windows = Windows(db, owner, clock.now() + _ROUNDING)
    windows.load([owner], rate)
    yield windows[owner]
    windows.save()


def prune_page() -> int:
    """Delete some of the windows in which no start counts any more, and count them."""
    with session() as db, db.atomic():
        empty = db.unlocked_rows(RateWindow).filter(empty_at__lte=times.now()).order_by("empty_at")
        return db.rows(RateWindow).filter(pk__in=list(empty.values_list("pk", flat=True)[:BATCH])).delete()[0]
