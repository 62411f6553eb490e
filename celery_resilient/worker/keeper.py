"""The thread for all that may take its time: recovering dead workers' jobs, and the ledger's upkeep."""

import logging
import time
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from celery_resilient import clock
from celery_resilient.decision import Cause
from celery_resilient.ledger import ledger
from celery_resilient.ledger.records import UNTOLD, Interruption
from celery_resilient.worker import prefetched, revoking
from celery_resilient.worker.heartbeat import BEATS_A_LEASE
from celery_resilient.worker.threads import Loop, contained

if TYPE_CHECKING:
    from celery_resilient.worker.node import Node

logger = logging.getLogger("celery_resilient")

_PATROLS_A_WELCOME = 5


class Keeper(Loop):
    def __init__(self, node: "Node") -> None:
        super().__init__()
        self._node = node
        self._duties: set[str] = set()
        self._next_patrol = 0.0
        self._patrols = 0
        self._restore_before: float | None = None

    def attend(self, duties: Iterable[str]) -> None:
        self._duties.update(duties)
        if self._duties:
            self.wake()

    def restore_prefetched(self, before: float) -> None:
        self._restore_before = max(before, self._restore_before or 0)
        self.wake()

    def round(self) -> float:
        if time.monotonic() >= self._next_patrol:
            self._next_patrol = time.monotonic() + self._node.lease / BEATS_A_LEASE
            self._patrol()
        for duty in tuple(self._duties):
            contained(partial(self._attend, duty))
        if (before := self._restore_before) and prefetched.restore(self._node.app, self._node.tasks, before):
            self._restore_before = None if before == self._restore_before else self._restore_before
        return max(self._next_patrol - time.monotonic(), 0)

    def write_tallies(self) -> None:
        if tallies := self._node.scribe.take_tallies():
            ledger().fleet.count(tallies)

    def _attend(self, duty: str) -> float:
        self._duties.discard(duty)
        if duty == UNTOLD:
            revoking.tell(self._node.app, self._node.hostname)
        else:
            ledger().timers.attend(duty)
        self._node.dispatcher.expect(clock.now())
        return 0

    def _patrol(self) -> None:
        node, fleet = self._node, ledger().fleet
        may_judge = node.heartbeat.may_judge
        dead = fleet.expired(node.app_name) if may_judge else []
        self._recover(of_the_dead=may_judge)
        if dead:
            fleet.forget(dead)
            self.restore_prefetched(clock.now() - node.lease / 2)
        if self._patrols % _PATROLS_A_WELCOME == 0:
            fleet.welcome(node.app_name, list(node.app.tasks), node.queues())
        self._patrols += 1
        self.write_tallies()

    def _recover(self, *, of_the_dead: bool) -> None:
        node = self._node
        for token, worker in ledger().fleet.strays(node.id, node.app_name, of_the_dead=of_the_dead):
            if token.partition(".")[0] in node.held:
                continue
            why = "its worker lost track of it" if worker == node.id else "its worker died"
            if ledger().jobs.release(token, Interruption(Cause.CRASH, why), unless_locked=True):
                logger.warning("A running job is recovered: %s", why)
                node.dispatcher.expect(clock.now())
