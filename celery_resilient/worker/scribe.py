"""The thread that writes for the parent process, whose event loop must never wait for the database."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from celery_resilient.core.records import Finished, Parcel
from celery_resilient.ledger import ledger
from celery_resilient.outages import retry_until_available
from celery_resilient.worker import acks
from celery_resilient.worker.execution import Report
from celery_resilient.worker.threads import Loop, contained, wait_until

if TYPE_CHECKING:
    from celery_resilient.worker.node import Node
    from celery_resilient.worker.request import Front

T = TypeVar("T")

_LINGER = 0.02
_BATCH = 400


class Parking(NamedTuple):
    parcel: Callable[[], Parcel]
    """Made in this thread, because it calls the project's `key` and `partition`."""
    then: Callable[[], None]


class Scribe(Loop):
    def __init__(self, node: "Node") -> None:
        super().__init__()
        self._node = node
        # Each item keeps its request alive, and so in `node.held`, until it is written.
        self._finished: deque[tuple[Finished, Front]] = deque()
        self._calls: deque[tuple[Callable[[], object], object]] = deque()
        self._parkings: deque[Parking] = deque()
        self._next_sweep = 0.0
        self._busy = False

    def report(self, request: "Front", report: Report) -> None:
        self._node.tallies.note(request.task, report)
        if report.finished:
            self._finished.append((report.finished, request))
            self.wake()
        elif report.waits:
            self._node.dispatcher.expect(report.waits[-1].until)

    def park(self, parking: Parking) -> None:
        self._parkings.append(parking)
        self.wake()

    def call(self, keep_alive: object, function: Callable[..., object], *args: Any) -> None:
        """Make a call that uses the ledger, as often as it takes for the database to answer."""
        self._calls.append((partial(function, *args), keep_alive))
        self.wake()

    def drain(self, patience: float) -> None:
        """Wait until all that was handed in is written."""
        wait_until(lambda: not (self._has_work or self._busy), patience)

    def round(self) -> float:
        self._busy = True
        written = self._write()
        self._busy = False
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + (contained(acks.sweep, self._node) or acks.SWEEP)
        if 0 < written < _BATCH and not (self._parkings or self._calls):
            time.sleep(_LINGER)  # A busy worker's next batch is the larger for it.
        return 0 if self._has_work else acks.SWEEP

    @property
    def _has_work(self) -> bool:
        return bool(self._finished or self._parkings or self._calls)

    def _write(self) -> int:
        """Return the number of finished jobs."""
        calls, finished = _take(self._calls), _take(self._finished)
        # Parking comes before the calls, so that a revocation finds the job that arrived before it.
        _in_one_go(self._park, _take(self._parkings))
        _in_one_go(self._finish, [item for item, _ in finished])
        for call, _ in calls:
            contained(retry_until_available, call)
        return len(finished)

    def _finish(self, finished: list[Finished]) -> None:
        retry_until_available(ledger().jobs.finish, finished)

    def _park(self, parkings: list[Parking]) -> None:
        parcels = [parking.parcel() for parking in parkings]
        retry_until_available(ledger().intake.park, parcels)
        self._node.dispatcher.expect(min(parcel.due_at for parcel in parcels))
        for parking in parkings:
            contained(parking.then)


def _take(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(min(len(queue), _BATCH))]


def _in_one_go(write: Callable[[list[T]], None], items: list[T]) -> None:
    """Or else one by one, so that an item that cannot be written spares the others."""
    if items and contained(write, items) and len(items) > 1:
        for item in items:
            contained(write, [item])
