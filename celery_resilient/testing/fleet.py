"""What a fleet of workers would do over time, done in one thread on a virtual clock."""

import math
import time
from collections.abc import Callable

from celery import Celery

from celery_resilient.celery import revoking
from celery_resilient.celery.simulated import HOSTNAME, SimulatedWorker
from celery_resilient.core.lanes import ANNOUNCE_REVOCATIONS
from celery_resilient.core.records import Claim
from celery_resilient.ledger import ledger
from celery_resilient.testing.broker import Broker, Sent
from celery_resilient.worker import publisher
from celery_resilient.worker.claimer import FleetView

_DUTIES = ("breakers", "pauses", "deadlines", "callers", "workflows")
"""The duties that move jobs. Pruning is left out, so that a test can look at what happened days ago."""
_TICK = 0.05
_MOST_ROUNDS_AT_ONE_TIME = 200_000
_MOST_WAITS = 20_000
_MOST_SKIPS = 200_000
_CHECKS_IN_FULL = 100
"""A poll's first checks each take a run of the job, as on a worker."""


class Fleet(FleetView):
    def __init__(self, broker: Broker, holds_jobs: Callable[[], bool]) -> None:
        super().__init__()
        self.now = float(math.ceil(time.time()))
        self._broker, self._holds_jobs = broker, holds_jobs
        self._workers: dict[Celery, SimulatedWorker] = {}
        self._early: list[tuple[float, Sent]] = []
        self._timers: list[float] = []
        self._until, self._skips = 0.0, 0
        self.keeps_running: Callable[[Claim], bool] = lambda claim: False
        self.kept: list[tuple[SimulatedWorker, Claim]] = []
        """The jobs that count as running, and whose bodies have yet to run."""

    def serves(self, app: str, queue: str) -> bool:
        """Each app that the test has used has a worker on every queue."""
        return app in ("", *self._broker.apps)

    def skip(self, seconds: float) -> None:
        self.now = round(self.now + seconds, 6)  # As the database rounds its timers.

    def skip_to(self, moment: float, checks: int) -> bool:
        """Move the clock on within a long poll, if nothing else happens by then."""
        is_quiet = moment <= self._until and not self._broker.messages
        if checks <= _CHECKS_IN_FULL or self._skips >= _MOST_SKIPS or not is_quiet:
            return False
        agenda = ledger().maintenance.agenda()
        duties = (agenda.duties.get(duty, math.inf) for duty in (*_DUTIES, ANNOUNCE_REVOCATIONS))
        if min(*duties, *agenda.lanes.values(), *(when for when, _ in self._early)) <= moment:
            return False
        self.now, self._skips = round(moment, 6), self._skips + 1
        return True

    def work(self, until: float) -> None:
        """Do all that falls due by `until`. The clock stops at the last thing done."""
        self._until, self._skips = until, 0
        for _ in range(_MOST_WAITS):
            if all(self._round() for _ in range(_MOST_ROUNDS_AT_ONE_TIME)):
                break
            # What is due and has not moved is paced.
            coming = min(
                (when if when > self.now else self.now + _TICK for when in self._timers), default=math.inf
            )
            if coming > until or coming == math.inf:
                return
            self.now = round(coming + 5e-7, 6)
        raise AssertionError(
            f"Jobs are still busy after {_MOST_WAITS:,} waits. If one never ends, use `advance()`."
        )

    def _round(self) -> bool:
        """Do one thing that is due, and say whether there was any. If not, `_timers` has what is to come."""
        if self._deliver_messages():
            return True
        for worker, claim in self.kept:
            if not self.keeps_running(claim):
                self.kept.remove((worker, claim))
                worker.run(claim)
                return True
        self._timers = [when for when, _ in self._early]
        return any(self._serve(app) for app in self._broker.apps.values())

    def _deliver_messages(self) -> bool:
        due = [sent for when, sent in self._early if when <= self.now]
        self._early = [(when, sent) for when, sent in self._early if when > self.now]
        due += [self._broker.messages.popleft() for _ in range(len(self._broker.messages))]
        for sent in due:
            worker = self._worker(sent.app)
            if (eta := worker.eta_in_memory(sent.raw)) and eta > self.now:
                self._early.append((eta, sent))
            else:
                worker.receive(sent.raw, sent.queue)
        return bool(due)

    def _serve(self, app: Celery) -> bool:
        worker = self._worker(app)
        worker.claimer.flow.unblock()
        claimer, agenda = worker.claimer, worker.claimer.poll()
        duties = agenda.duties
        self._timers += [due_at for lane, due_at in agenda.lanes.items() if lane.via_broker]
        for lane in claimer.for_the_broker:
            publisher.publish_due(app, lane, HOSTNAME, set())
        if duties.get("workflows", math.inf) <= self.now:
            ledger().maintenance.perform("workflows")
            return True
        while claimer.next_due() <= self.now:
            for claim in claimer.claim(1):
                if self.keeps_running(claim):
                    self._keep(worker, claim)
                else:
                    worker.run(claim)
                return True
        if claimer.needs_poll:
            return True
        if ANNOUNCE_REVOCATIONS in duties and revoking.announce(app, HOSTNAME):
            return True
        # Holding a job changes what is due, so the agenda is read again.
        duties = (
            claimer.poll().duties
            if self._holds_jobs()
            else {
                duty: at for duty, at in duties.items() if at <= self.now or duty in ("callers", "workflows")
            }
        )
        due = [duty for duty in _DUTIES if duties.get(duty, math.inf) <= self.now]
        for duty in due:
            ledger().maintenance.perform(duty)
        self._timers += [claimer.next_due(), *(duties[duty] for duty in _DUTIES if duty in duties)]
        return bool(due or claimer.for_the_broker)

    def _keep(self, worker: SimulatedWorker, claim: Claim) -> None:
        """Take the job as far as its start, unless it is a duplicate or must wait for its twin."""
        job = claim.job
        if job.outcome or not job.uniqueness or ledger().uniqueness.admit(job):
            ledger().jobs.start(job)
            job.permit = None  # It has started, as far as a rate is concerned.
            self.kept.append((worker, claim))

    def _worker(self, app: Celery) -> SimulatedWorker:
        if app not in self._workers:
            self._workers[app] = SimulatedWorker(app, self._broker.revoked, self)
        return self._workers[app]
