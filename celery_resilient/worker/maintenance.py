"""The thread for the ledger's upkeep: probes, pauses, batches, mail, pruning and the workers' counts."""

import time
from collections.abc import Callable

from celery_resilient.core import clock
from celery_resilient.core.fleet import WorkerInfo
from celery_resilient.core.lanes import ANNOUNCE_REVOCATIONS, Agenda
from celery_resilient.ledger import ledger
from celery_resilient.worker.heartbeat import BEATS_A_LEASE
from celery_resilient.worker.stats import Stats
from celery_resilient.worker.threads import Loop, log_errors


class Maintenance(Loop):
    def __init__(
        self,
        info: Callable[[], WorkerInfo],
        stats: Stats,
        announce_revocations: Callable[[], bool],
        on_change: Callable[[], None],
    ) -> None:
        """`announce_revocations` says whether it found any.

        `on_change` is called when a duty may have moved jobs.
        """
        super().__init__()
        self._info, self._stats = info, stats
        self._announce_revocations, self._on_change = announce_revocations, on_change
        self._due: set[str] = set()
        self._failed_until: dict[str, float] = {}
        self._next_stats = self._next_replay = 0.0

    def note(self, agenda: Agenda) -> None:
        """Take on the agenda's duties that are due."""
        now, ticks = clock.now(), time.monotonic()
        due = (duty for duty, due_at in agenda.duties.items() if due_at <= now)
        self._due.update([duty for duty in due if self._failed_until.get(duty, 0) <= ticks])
        if self._due:
            self.wake()

    def round(self) -> float:
        for duty in tuple(self._due):
            self._failed_until[duty] = log_errors(self._perform, duty) + time.monotonic()
            self._due.discard(duty)
        now, lease = time.monotonic(), ledger().storage.lease()
        if now >= self._next_stats:
            self._next_stats = now + lease / BEATS_A_LEASE
            self._stats.write()
        if now >= self._next_replay:
            self._next_replay, worker = now + lease, self._info()
            ledger().maintenance.replay_unregistered(worker.app, worker.tasks, worker.queues)
        return self._next_stats - time.monotonic()

    def _perform(self, duty: str) -> None:
        is_own = duty == ANNOUNCE_REVOCATIONS
        if self._announce_revocations() if is_own else ledger().maintenance.perform(duty):
            self._on_change()
