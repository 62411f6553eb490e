"""Writing a prefork child its next job while it still runs one, as long as jobs are brief.

A child that has to wait for the parent between two brief jobs is idle half of the time.

A next job must not wait behind one that turns out to be long, and a pipe gives nothing back. So the job has a
`start_by`, after which the child refuses it. A child acknowledges a job before it reads the clock. So if that
time has passed and no acknowledgement has been sent, the job will never start there, and can be given back.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from billiard.pool import READY
from celery.concurrency import prefork

from celery_resilient.celery import interruptions, prefork_writes
from celery_resilient.celery.request import TrackedRequest

_BRIEF = 0.01
_BRIEF_IN_A_ROW = 32
_START_WITHIN = 0.1
_FITS_A_PIPE = 8192


def is_possible(consumer: Any) -> bool:
    has_semaphore = consumer.hub and consumer.controller.pool_putlocks
    return bool(has_semaphore and isinstance(consumer.pool, prefork.TaskPool))


class Pipeline:
    """Sends requests to a prefork pool that has an event loop. Each child has at most one next job."""

    def __init__(self, consumer: Any) -> None:
        self._consumer, self._pool = consumer, consumer.pool._pool
        self._semaphore = consumer.controller.semaphore
        self._next: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        """The pool's number of each child's next job."""
        self._brief_in_a_row = 0
        handlers = self._pool._result_handler.state_handlers
        handlers[READY] = partial(self._on_ready, handlers[READY])

    def has_room(self) -> bool:
        return self._child_without_next() is not None

    def send(self, request: TrackedRequest) -> None:
        """Send the request as Celery would or, if every child is busy, as a child's next job."""
        # The semaphore alone would not tell: the pool also releases it for each child that exits.
        has_idle_child = self._semaphore.value and self._pool._all_inqueues - self._pool._busy_workers
        if has_idle_child or (pipe := self._child_without_next()) is None:
            self._consumer.on_task_request(request)
            return
        request.start_by = time.monotonic() + _START_WITHIN
        if request.revoked() or not (job := request.send_to(self._consumer.pool)):
            return
        if job._payload[2] > _FITS_A_PIPE:  # The pool writes it to the first child that is free.
            self._take_slot()
            return
        self._next[self._pool._fileno_to_inq[pipe]] = job._job
        self._pool._busy_workers.discard(pipe)  # The write makes it busy again.
        prefork_writes.write_to(pipe, self._pool, self._consumer.hub)

    def is_overdue(self, request: TrackedRequest) -> bool:
        """Whether the request is a next job that its child is sure to refuse."""
        if not request.is_next_job or time.monotonic() <= request.start_by:
            return False
        self._brief_in_a_row = 0
        child = interruptions.child_of(request)
        with suppress(OSError):  # The pool closes a dead child's pipe once it has read all of it.
            return not (child and child.outq._reader.poll(0))
        return True

    def _child_without_next(self) -> int | None:
        """The pipe to a busy child that may be sent a next job. None while any task waits for a slot."""
        pool = self._pool
        if self._brief_in_a_row >= _BRIEF_IN_A_ROW and not (pool.outbound_buffer or self._semaphore._waiting):
            for pipe in pool._busy_workers - pool._active_writes:
                if (child := pool._fileno_to_inq.get(pipe)) and child not in self._next:
                    return int(pipe)
        return None

    def _on_ready(self, celerys: Callable[..., None], number: int, part: Any, result: Any, pipe: int) -> None:
        """Note how long a job took. If its child has a next job, keep the pool from seeing it as free."""
        job, child = self._pool._cache.get(number), self._pool._fileno_to_inq.get(pipe)
        is_brief = job and job._time_accepted and time.monotonic() - job._time_accepted < _BRIEF
        self._brief_in_a_row = self._brief_in_a_row + 1 if is_brief else 0
        has_next = child is not None and self._next.pop(child, number) != number
        if has_next:
            self._take_slot()
        celerys(number, part, result, None if has_next else pipe)

    def _take_slot(self) -> None:
        """Take from the worker's semaphore the slot that the pool releases when the job ends."""
        self._semaphore.acquire(lambda: None)
