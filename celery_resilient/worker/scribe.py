"""The thread that writes for the parent process, whose event loop must never wait for the database."""

import logging
import os
import time
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from celery_resilient import clock
from celery_resilient.decision import Cause
from celery_resilient.ledger import ledger
from celery_resilient.ledger.records import Finished, Interruption, Parcel, State
from celery_resilient.outages import patiently
from celery_resilient.worker.execution import Report
from celery_resilient.worker.request import Front
from celery_resilient.worker.threads import Loop, contained

if TYPE_CHECKING:
    from celery_resilient.worker.node import Node

T = TypeVar("T")

logger = logging.getLogger("celery_resilient")

_LINGER = 0.01
_SWEEP = 0.25
_BATCH = 400
_LEASES_UNSTARTED = 15
_DYING_TAKES = 5.0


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
        self._parkings: deque[Parking] = deque()
        self._calls: deque[tuple[Callable[[], object], object]] = deque()
        self._tallies: Counter[tuple[str, str]] = Counter()
        self._swept_at = 0.0
        self._busy = False

    def report(self, request: Front, report: Report) -> None:
        self._count(request, report)
        if report.finished:
            self._finished.append((report.finished, request))
            self.wake()
        elif report.waits:
            self._node.dispatcher.expect(report.waits[-1].until)

    def park(self, parking: Parking) -> None:
        self._parkings.append(parking)
        self.wake()

    def release(self, request: Front, interruption: Interruption) -> None:
        self.call(request, self._release, request, interruption)

    def call(self, keep_alive: object, function: Callable[..., object], *args: Any) -> None:
        self._calls.append((partial(function, *args), keep_alive))
        self.wake()

    def take_tallies(self) -> Counter[tuple[str, str]]:
        taken, self._tallies = self._tallies, Counter()
        return taken

    def drain(self, patience: float) -> None:
        """Wait until all that was handed in is written."""
        give_up = time.monotonic() + patience
        while (self._finished or self._parkings or self._calls or self._busy) and time.monotonic() < give_up:
            time.sleep(_LINGER)

    def round(self) -> float:
        self._busy = True
        try:
            # Parking comes first, so that a revocation finds the job that arrived before it.
            calls, parked = _take(self._calls), self._write_parkings()
            finished = _take(self._finished)
            if finished:
                patiently(ledger().jobs.finish, [item for item, _ in finished])
            for call, _ in calls:
                contained(partial(_done, call))
        finally:
            self._busy = False
        if time.monotonic() - self._swept_at > _SWEEP:
            self._swept_at = time.monotonic()
            self._free_the_broker()
        if finished and not parked and len(finished) < _BATCH:
            time.sleep(_LINGER)  # A busy worker's next batch is the larger for it.
        return 0 if self._finished or self._parkings or self._calls else _SWEEP

    def _write_parkings(self) -> bool:
        parkings = [(parking.parcel(), parking.then) for parking in _take(self._parkings)]
        if parkings and contained(partial(self._park, parkings)):
            for (
                parking
            ) in parkings:  # One that cannot be stored stays with the broker, and spares the others.
                contained(partial(self._park, [parking]))
        return bool(parkings)

    def _park(self, parkings: list[tuple[Parcel, Callable[[], None]]]) -> float:
        patiently(ledger().intake.park, [parcel for parcel, _ in parkings])
        self._node.dispatcher.expect(min(parcel.due_at for parcel, _ in parkings))
        for _, then in parkings:
            then()
        return 0

    def _release(self, request: Front, interruption: Interruption) -> None:
        if interruption.cause is not Cause.CRASH and self._node.backstop_folder:
            _wait_for_exit(request.worker_pid if not interruption.stack else None)
        ticket = request.delivery.ticket
        if not ledger().jobs.release(ticket.token, interruption) and ticket.stamp.generation == 0:
            # It died before its claim. Or after it had let the job go, and then this changes nothing.
            ledger().intake.park([request.parcel(clock.now(), interruption.cause)])
        request.recorded = True
        request.acknowledge()
        self._node.dispatcher.expect(clock.now())

    def _free_the_broker(self) -> None:
        """Ack the messages of long runs, and of long waits for a free slot, well before any broker's timeout."""
        now, lease = clock.now(), self._node.lease
        unacked = [
            request for request in self._node.requests() if not request.recorded and not request.settled
        ]
        started = [request for request in unacked if request.time_start and request.time_start < now - _SWEEP]
        claimed = (
            ledger().intake.claimed([request.delivery.ticket for request in started]) if started else set()
        )
        stale = [r for r in unacked if not r.time_start and r.received_at < now - _LEASES_UNSTARTED * lease]
        if first := [
            request.parcel(now + lease, Cause.REQUEUE)
            for request in stale
            if not request.delivery.ticket.stamp.generation
        ]:
            ledger().intake.back_up([parcel._replace(may_repeat=False) for parcel in first])
        for request in stale:
            self._node.courier.narrow_window_for(request)
        for request in (*stale, *(r for r in started if r.delivery.ticket.token in claimed)):
            request.recorded = True
            request.acknowledge()

    def _count(self, request: Front, report: Report) -> None:
        policy = request.task.code_policy.name if request.task.follows_policy else ""
        for entry in report.waits:
            if entry.cause in (Cause.ERROR, Cause.RETRY, Cause.CRASH, Cause.TIMEOUT):
                self._tallies[policy, "timed_out" if entry.cause is Cause.TIMEOUT else "retried"] += 1
        if report.finished and report.finished.state is not State.FAILED:
            self._tallies[policy, "died" if report.finished.state is State.DEAD else "succeeded"] += 1


def _take(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(min(len(queue), _BATCH))]


def _done(call: Callable[[], object]) -> float:
    patiently(call)
    return 0


def _wait_for_exit(pid: int | None) -> None:
    """Celery reports a hard limit before it kills the child, and attempts must not overlap."""
    give_up = time.monotonic() + _DYING_TAKES
    while pid and time.monotonic() < give_up:
        try:
            os.kill(pid, 0)
        except OSError:
            return
        time.sleep(_LINGER)
