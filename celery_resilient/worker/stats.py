"""Counts of what a worker's jobs came to, gathered in memory and written every few seconds."""

from collections import Counter, deque

from celery_resilient.core.decision import Cause
from celery_resilient.core.states import State
from celery_resilient.ledger import ledger

_COLUMNS: dict[Cause | State, str] = {
    Cause.ERROR: "retried",
    Cause.RETRY: "retried",
    Cause.CRASH: "retried",
    Cause.TIMEOUT: "timed_out",
    State.SUCCEEDED: "succeeded",
    State.DEAD: "died",
}


class Stats:
    def __init__(self) -> None:
        self._noted: deque[tuple[str, str]] = deque()  # Any thread may append to it without a lock.
        self._unwritten: Counter[tuple[str, str]] = Counter()

    def note(self, policy: str, happened: Cause | State) -> None:
        """Count the cause of a wait, or a job's final state."""
        if happened in _COLUMNS:
            self._noted.append((policy, _COLUMNS[happened]))

    def write(self) -> None:
        self._unwritten.update(self._noted.popleft() for _ in range(len(self._noted)))
        if self._unwritten:
            ledger().fleet.count(self._unwritten)
            self._unwritten = Counter()
