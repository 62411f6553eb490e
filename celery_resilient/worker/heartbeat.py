"""The worker's lease, renewed from a real OS thread so that no busy greenlet can starve it."""

import time
from collections.abc import Callable

from celery_resilient.core import clock
from celery_resilient.core.fleet import WorkerInfo
from celery_resilient.execution import native_threads
from celery_resilient.ledger import ledger
from celery_resilient.worker.threads import log_errors, wait_until

BEATS_A_LEASE = 5


class Heartbeat:
    def __init__(self, worker_id: str, lease: float) -> None:
        self._worker_id, self._lease = worker_id, lease
        self.active_at: Callable[[], float] = clock.now
        """When the worker last showed that it can do work, which `health` compares with the heartbeat."""
        self._registered: WorkerInfo | None = None
        self._steady: tuple[float, float] | None = None
        """When the first and the last began of the beats that have come without a gap."""
        self._usable_until = 0.0
        self._stop = native_threads.lock()
        self._stop.acquire()
        self._is_beating = False

    @property
    def has_lease(self) -> bool:
        """Whether enough of the lease is left to claim or start a job."""
        return time.monotonic() < self._usable_until

    @property
    def may_judge(self) -> bool:
        """Whether the database has answered for a whole lease, so that every live worker could report."""
        steady, now = self._steady, time.monotonic()
        return steady is not None and now - steady[0] >= self._lease and now - steady[1] < self._lease / 2

    def register(self, info: WorkerInfo) -> None:
        """Store what the worker serves, if that has changed or its row has been deleted."""
        if info != self._registered:
            began = time.monotonic()
            ledger().fleet.register(info)
            self._registered = info
            self._renewed(began)

    def start(self) -> None:
        self._is_beating = True
        native_threads.start(self._run)

    def stop(self) -> None:
        self._stop.release()
        wait_until(lambda: not self._is_beating, timeout=2)

    def _run(self) -> None:
        pause = interval = self._lease / BEATS_A_LEASE
        while not self._stop.acquire(timeout=pause):
            if failed := log_errors(self._beat):
                self._steady = None
            pause = min(failed, interval / 4) or interval
        self._is_beating = False

    def _beat(self) -> None:
        began = time.monotonic()
        if ledger().fleet.beat(self._worker_id, self.active_at()):
            self._renewed(began)
        else:
            self._registered = None

    def _renewed(self, began: float) -> None:
        steady = self._steady
        self._steady = (steady[0] if steady and began - steady[1] < self._lease / 2 else began), began
        self._usable_until = began + 0.7 * self._lease
