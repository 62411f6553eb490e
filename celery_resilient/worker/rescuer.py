"""The thread that recovers the jobs of workers that have died."""

import logging
from collections.abc import Callable

from celery_resilient.core.decision import Cause
from celery_resilient.core.fleet import OrphanedJob
from celery_resilient.core.records import Interruption
from celery_resilient.ledger import ledger
from celery_resilient.worker.fetcher import Fetcher
from celery_resilient.worker.heartbeat import BEATS_A_LEASE, Heartbeat
from celery_resilient.worker.threads import Loop

logger = logging.getLogger("celery_resilient")


class Rescuer(Loop):
    def __init__(
        self,
        worker_id: str,
        app_name: str,
        heartbeat: Heartbeat,
        fetcher: Fetcher,
        restore: Callable[[], bool],
    ) -> None:
        """`restore` gives back the messages that dead workers had not stored, or returns False."""
        super().__init__()
        self._worker_id, self._app_name, self._restore = worker_id, app_name, restore
        self._heartbeat, self._fetcher = heartbeat, fetcher
        self._suspects: set[str] = set()
        self.must_restore = False
        """This worker has lost the broker, and with it the messages that it had received."""

    def round(self) -> float:
        fleet, judging = ledger().fleet, self._heartbeat.may_judge
        dead = fleet.expired(self._app_name) if judging else []
        orphans = fleet.orphans(self._worker_id, of_the_dead=judging)
        # If the queries hung through an outage, everyone looks dead.
        if self._heartbeat.may_judge or not judging:
            self._rescue(orphans)
            # The dead keep their rows until this has worked, so that any worker can try it again.
            if (dead or self.must_restore) and self._restore():
                self.must_restore = False
                fleet.forget(dead)
        return ledger().storage.lease() / BEATS_A_LEASE

    def _rescue(self, orphans: list[OrphanedJob]) -> None:
        # One of its own must be unknown twice, because a claim is committed before the fetcher has its
        # answer.
        unknown = [job for job in orphans if job.token not in self._fetcher.tokens]
        lost = [job for job in unknown if job.worker != self._worker_id or job.token in self._suspects]
        self._suspects = {job.token for job in unknown}
        for job in lost:
            why = "its worker lost track of it" if job.worker == self._worker_id else "its worker died"
            if ledger().jobs.rescue(job.id, job.token, Interruption(Cause.CRASH, why, unconfirmed=True)):
                logger.warning("Task %s[%s] is recovered: %s", job.task_name, job.task_id, why)
                self._fetcher.poll_soon()
