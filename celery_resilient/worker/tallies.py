"""Counts of what a worker's jobs came to, gathered in memory and written every few seconds."""

from collections import Counter, deque

from celery import Task

from celery_resilient.core.decision import Cause
from celery_resilient.core.records import State
from celery_resilient.ledger import ledger
from celery_resilient.worker.execution import Report

_COLUMNS: dict[Cause | State, str] = {
    Cause.ERROR: "retried",
    Cause.RETRY: "retried",
    Cause.CRASH: "retried",
    Cause.TIMEOUT: "timed_out",
    State.SUCCEEDED: "succeeded",
    State.DEAD: "died",
}


class Tallies:
    def __init__(self) -> None:
        self._noted: deque[tuple[str, str]] = deque()  # Any thread may append to it without a lock.
        self._unwritten: Counter[tuple[str, str]] = Counter()

    def note(self, task: Task, report: Report) -> None:
        policy = task.code_policy.name if task.follows_policy else ""
        for happened in (*(entry.cause for entry in report.waits), report.finished and report.finished.state):
            if happened in _COLUMNS:
                self._noted.append((policy, _COLUMNS[happened]))

    def write(self) -> None:
        self._unwritten.update(self._noted.popleft() for _ in range(len(self._noted)))
        if self._unwritten:
            ledger().fleet.count(self._unwritten)
            self._unwritten = Counter()
