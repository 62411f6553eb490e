"""The thread for all that may take its time: recovering dead workers' jobs, and the ledger's upkeep."""

import logging
import time
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING

from celery_resilient.core import clock
from celery_resilient.core.decision import Cause
from celery_resilient.core.records import UNTOLD, Interruption, Stray
from celery_resilient.ledger import ledger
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
        self._resting: dict[str, float] = {}
        """When each duty that failed may be tried again."""
        self._disconnections: deque[float] = deque()
        self._next_patrol = 0.0
        self._patrols = 0

    def attend(self, duties: Iterable[str]) -> None:
        now = time.monotonic()
        self._duties.update([duty for duty in duties if self._resting.get(duty, 0) <= now])
        if self._duties:
            self.wake()

    def restore_prefetched(self, disconnected_at: float) -> None:
        """Give back what this worker had prefetched, and forgot, when it lost the broker."""
        self._disconnections.append(disconnected_at)
        self.wake()

    @property
    def has_restored(self) -> bool:
        return not self._disconnections

    def round(self) -> float:
        if time.monotonic() >= self._next_patrol:
            self._next_patrol = time.monotonic() + self._node.lease / BEATS_A_LEASE
            self._patrol()
        for duty in tuple(self._duties):
            self._resting[duty] = contained(self._attend, duty) + time.monotonic()
            self._duties.discard(duty)
            self._node.dispatcher.expect(clock.now())
        while self._disconnections and self._restore(before=self._disconnections[0]):
            self._disconnections.popleft()
        return max(self._next_patrol - time.monotonic(), 0)

    def _attend(self, duty: str) -> None:
        if duty == UNTOLD:
            revoking.tell(self._node.app, self._node.hostname)
        else:
            ledger().timers.attend(duty)

    def _patrol(self) -> None:
        node = self._node
        self._recover()
        node.tallies.write()
        self._patrols += 1
        if self._patrols % _PATROLS_A_WELCOME == 1:
            ledger().timers.welcome(node.app_name, list(node.app.tasks), node.queues())

    def _recover(self) -> None:
        node, fleet = self._node, ledger().fleet
        judging = node.heartbeat.may_judge
        dead = fleet.expired(node.app_name) if judging else []
        strays = fleet.strays(node.id, node.app_name, of_the_dead=judging)
        if judging and not node.heartbeat.may_judge:
            return  # The queries hung through an outage, after which everyone looks dead.
        for stray in strays:
            self._release(stray)
        # Their rows stay until this has worked, so that any worker can try it again.
        if dead and self._restore(before=clock.now() - node.lease / 2):
            fleet.forget(dead)

    def _release(self, stray: Stray) -> None:
        node = self._node
        if stray.token.partition(".")[0] in node.held:
            return
        why = "its worker lost track of it" if stray.worker == node.id else "its worker died"
        if ledger().jobs.release(stray.token, Interruption(Cause.CRASH, why), unless_locked=True):
            logger.warning("Task %s[%s] is recovered: %s", stray.task_name, stray.task_id, why)
            node.dispatcher.expect(clock.now())

    def _restore(self, before: float) -> bool:
        return prefetched.restore(self._node.app, self._node.tasks, before)
