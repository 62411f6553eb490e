"""The thread that writes in batches for the consumer, whose event loop must never wait for the database."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from celery_resilient.core.records import Finished, Job, NewJob
from celery_resilient.ledger import ledger
from celery_resilient.outages import retry_until_available
from celery_resilient.worker.threads import Loop, log_errors, wait_until

T = TypeVar("T")

_LINGER = 0.02
"""Seconds for which finished jobs gather, and for which a job runs before its start is recorded."""
_IDLE_PAUSE = 0.05
_REPEAT_AFTER = 1.0
_BATCH = 400


class Received(Protocol):
    """A message that is to become a job."""

    may_repeat: bool
    """Its job id comes from its content, and an equal message before it was another job."""

    def new_job(self) -> NewJob | None:
        """The message's job, or None if the ledger cannot take it.

        It runs in the writer, because it calls the task's `key`.
        """


class BatchWriter(Loop):
    """Writes received messages, starts and finished jobs in batches, and makes other calls to the ledger."""

    def __init__(self, tokens: set[str]) -> None:
        super().__init__()
        self.on_received: Callable[[list[Any], list[NewJob], list[Any]], None] = lambda *_: None
        """Called with the messages that are now stored, their jobs, and those that cannot be stored."""
        self.on_freed: Callable[[], None] = lambda: None
        """Called when the end of a job that kept others waiting has been written."""
        self._tokens, self._has_freed = tokens, False
        self._received: deque[Received] = deque()
        self._started: dict[str, tuple[float, Job]] = {}
        self._finished: deque[Finished] = deque()
        self._calls: deque[Callable[[], object]] = deque()
        self._repeats: deque[tuple[float, Callable[[], bool]]] = deque()
        self._finish_at = self._record_starts_at = 0.0
        self._is_busy = False

    def store(self, received: Received) -> None:
        self._received.append(received)
        self.wake()

    def started(self, job: Job) -> None:
        """Record the job's start in a moment, unless it has ended by then."""
        self._started[job.token] = time.monotonic(), job

    def ended(self, token: str, finished: Finished | None) -> None:
        """Write what is left of a job that has left the pool, and then let go of it."""
        self._started.pop(token, None)
        if finished is None:
            self._tokens.discard(token)
            return
        self._finished.append(finished)
        if len(self._finished) == 1:
            self.wake()

    def flush_finished(self) -> None:
        """Write the ends that were handed in at once, because other jobs wait for them."""
        self._has_freed = True
        self.wake()

    def call(self, function: Callable[..., object], *args: Any) -> None:
        """Make a call that uses the ledger, as often as it takes for the database to answer."""
        self._calls.append(partial(function, *args))
        self.wake()

    def call_for(self, job: Job, function: Callable[..., object], *args: Any) -> None:
        """Make a call that is the job's last write, and then let go of the job whatever came of it."""
        self.call(function, *args)
        self.call(self.ended, job.token, None)

    def repeat_until_done(self, function: Callable[[], bool]) -> None:
        """Call a function that passes over locked rows, now and then, until it returns True."""

        def attempt() -> None:
            if not function():
                self._repeats.append((time.monotonic() + _REPEAT_AFTER, function))

        self.call(attempt)

    def drain(self, timeout: float) -> None:
        """Wait until all that was handed in is written."""
        wait_until(lambda: not (self._received or self._finished or self._calls or self._is_busy), timeout)

    def round(self) -> float:
        self._is_busy, now = True, time.monotonic()
        while self._repeats and self._repeats[0][0] <= now:
            self.repeat_until_done(self._repeats.popleft()[1])
        calls = _take(self._calls)
        # Messages come before calls, so that a revocation finds the job that arrived before it.
        if self._received:
            self._store(_take(self._received))
        if has_freed := self._has_freed:
            self._has_freed = False
        if self._finished and (has_freed or now >= self._finish_at or len(self._finished) >= _BATCH):
            self._finish(_take(self._finished))
        if has_freed:
            self.on_freed()
        for call in calls:
            log_errors(retry_until_available, call)
        if now >= self._record_starts_at:
            self._record_starts(now)
        self._is_busy = False
        if self._received or self._calls:
            return 0
        return self._finish_at - time.monotonic() if self._finished else _IDLE_PAUSE

    def _store(self, received: list[Received]) -> None:
        jobs: dict[Received, NewJob] = {}

        def prepare(each: Received) -> None:
            if new := each.new_job():
                jobs[each] = new

        for each in received:
            log_errors(retry_until_available, prepare, each)
        failed = _write_all(lambda some: store({each: jobs[each] for each in some}), list(jobs))
        stored = [each for each in jobs if each not in failed]
        refused = [each for each in received if each not in jobs or each in failed]
        self.on_received(stored, [jobs[each] for each in stored], refused)

    def _finish(self, finished: list[Finished]) -> None:
        """Write the jobs' ends. One whose row a caller's transaction has locked waits for a later batch."""
        locked: set[str] = set()
        _write_all(lambda some: locked.update(ledger().jobs.finish(some, skip_locked=True)), finished)
        self._finished.extend(each for each in finished if each.token in locked)
        self._tokens.difference_update(each.token for each in finished if each.token not in locked)
        self._finish_at = time.monotonic() + _LINGER

    def _record_starts(self, now: float) -> None:
        if jobs := [job for since, job in tuple(self._started.values()) if since < now - _LINGER][:_BATCH]:
            self.repeat_until_done(partial(ledger().jobs.start_unlocked, jobs))
            self._record_starts_at = now + (_IDLE_PAUSE if len(jobs) < _BATCH else 0)
        for job in jobs:
            self._started.pop(job.token, None)


def store(jobs: dict[Received, NewJob]) -> None:
    """Insert the jobs of received messages. Safe to repeat."""
    repeatable = {new.job.id + new.job.idempotency_key: new for each, new in jobs.items() if each.may_repeat}
    ledger().jobs.insert(list(jobs.values()))
    if repeatable and (twins := ledger().queue.stored_as_others([new.job for new in repeatable.values()])):
        # The same message was sent again on purpose. Its own idempotency key serves as its id.
        again = [repeatable[job.id + job.idempotency_key] for job in twins]
        for new in again:
            new.job.id = new.job.idempotency_key
        ledger().jobs.insert(again)
    ledger().uniqueness.merge([new.job for new in jobs.values()])


def _take(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(min(len(queue), _BATCH))]


def _write_all(write: Callable[[Sequence[T]], None], items: list[T]) -> list[T]:
    """Write the items together, or else one by one so that a bad one spares the others.

    Return the bad ones.
    """
    if not (items and log_errors(retry_until_available, write, items)):
        return []
    return [item for item in items if len(items) == 1 or log_errors(retry_until_available, write, [item])]
