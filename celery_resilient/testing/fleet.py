"""What a fleet of workers would do over time, done in one thread on a virtual clock."""

import math
import time
from collections.abc import Callable

from celery import Celery

from celery_resilient import publishing
from celery_resilient.core.records import UNTOLD, Agenda
from celery_resilient.ledger import ledger
from celery_resilient.testing.broker import Broker, Sent
from celery_resilient.worker import revoking, simulated

_GATES = ("breakers", "pauses", "deadlines")
"""The duties that move jobs. Pruning is left out, so that a test can look at what happened days ago."""
_TICK = 0.05
_MOST_ROUNDS = 20_000


class Fleet:
    def __init__(self, broker: Broker, holds_jobs: Callable[[], bool]) -> None:
        self.now = float(math.ceil(time.time()))
        self._broker, self._holds_jobs = broker, holds_jobs
        self._early: list[tuple[float, Sent]] = []

    def skip(self, seconds: float) -> None:
        self.now = round(self.now + seconds, 6)  # As the database rounds its timers.

    def work(self, until: float) -> None:
        """Do all that falls due by `until`. The clock stops at the last thing done."""
        for _ in range(_MOST_ROUNDS):
            agendas = {app: ledger().timers.agenda(name) for name, app in self._broker.apps.items()}
            if self._round(agendas):
                continue
            # What is due and has not moved is paced.
            timers = (when if when > self.now else self.now + _TICK for when in self._timers(agendas))
            coming = min(timers, default=None)
            if coming is None or coming > until:
                return
            self.now = coming
        raise AssertionError(
            f"Jobs are still busy after {_MOST_ROUNDS:,} rounds. If one never ends, use `advance()`."
        )

    def _round(self, agendas: dict[Celery, Agenda]) -> bool:
        """Say whether anything happened."""
        for app, agenda in agendas.items():
            ledger().controls.refresh(agenda.revision)
            self._dispatch(app, agenda)
        due = [sent for when, sent in self._early if when <= self.now]
        self._early = [(when, sent) for when, sent in self._early if when > self.now]
        due += [self._broker.messages.popleft() for _ in range(len(self._broker.messages))]
        for sent in due:
            self._deliver(sent)
        if due:
            return True
        attended = [self._attend(app, agenda) for app, agenda in agendas.items()]
        return any(attended)

    def _dispatch(self, app: Celery, agenda: Agenda) -> None:
        for lane in (lane for lane, when in agenda.lanes.items() if when <= self.now):
            with app.producer_or_acquire() as producer:
                for outgoing in ledger().timers.take(lane):
                    publishing.send(app, producer, outgoing)

    def _deliver(self, sent: Sent) -> None:
        eta = simulated.eta_of(sent.app, sent.raw)
        if eta and eta > self.now:
            self._early.append((eta, sent))
            return
        # Any change that a job has made to a breaker governs the very next job.
        ledger().controls.refresh(ledger().timers.agenda("").revision)
        simulated.handle(*sent, revoked=sent.raw.headers.get("id") in self._broker.revoked)

    def _attend(self, app: Celery, agenda: Agenda) -> bool:
        due = [duty for duty in _GATES if agenda.duties.get(duty, math.inf) <= self.now]
        for duty in due:
            ledger().timers.attend(duty)
        if UNTOLD in agenda.duties:
            revoking.tell(app, simulated.HOSTNAME)
        return bool(due) or UNTOLD in agenda.duties

    def _timers(self, agendas: dict[Celery, Agenda]) -> list[float]:
        timers = [when for when, _ in self._early]
        gates = _GATES if self._holds_jobs() else ()
        for agenda in agendas.values():
            timers += agenda.lanes.values()
            timers += (agenda.duties[duty] for duty in gates if duty in agenda.duties)
        return timers
