"""The pace at which the whole fleet releases a policy's waiting jobs."""

from celery_resilient.core import clock
from celery_resilient.core.text import digest
from django_celery_resilient.ledger.session import Session
from django_celery_resilient.models import Counter

_SLACK = 0.25
"""Seconds of unused allowance that are kept, so that a worker that looks a little late loses none."""


class Pace:
    """A policy's pace, locked until the caller's transaction ends."""

    def __init__(self, db: Session, policy: str, per_second: float) -> None:
        self._db, self._rate, self._now = db, per_second, clock.now()
        self._next = Counter.locked(f"pace:{digest(policy)}", db.alias)
        # The upper bound lets a raised rate take effect at once.
        self._start = min(max(self._next.value, self._now - _SLACK), self._now + 1 / per_second)

    def allowance(self) -> int:
        return 0 if self._start > self._now else int((self._now - self._start) * self._rate) + 1

    def spend(self, jobs: int) -> float:
        """Count the jobs, and return the time at which the next may go."""
        if jobs or self._start < self._next.value:
            self._next.value = self._start + jobs / self._rate
            self._next.save(using=self._db.alias)
        return self._start + jobs / self._rate
