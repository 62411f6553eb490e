"""One boot of a worker: its services, wired together, started and stopped."""

from collections.abc import Callable
from functools import partial

from celery import Celery

from celery_resilient.core.decision import Cause
from celery_resilient.core.identity import new_id
from celery_resilient.core.lanes import Agenda
from celery_resilient.core.records import Interruption
from celery_resilient.ledger import ledger
from celery_resilient.worker.fetcher import Capacity, Fetcher
from celery_resilient.worker.heartbeat import Heartbeat
from celery_resilient.worker.maintenance import Maintenance
from celery_resilient.worker.publisher import Publisher
from celery_resilient.worker.rescuer import Rescuer
from celery_resilient.worker.stats import Stats
from celery_resilient.worker.threads import log_errors
from celery_resilient.worker.writer import BatchWriter

SHUTDOWN = Interruption(Cause.SHUTDOWN, "its worker stopped it")
PATIENCE = 2.0
"""Seconds for which a stopping worker waits for a thread that has nothing of value to write."""


class Services:
    def __init__(
        self,
        app: Celery,
        capacity: Capacity,
        restore_messages: Callable[[], bool],
        announce_revocations: Callable[[], bool],
    ) -> None:
        self.id, self.lease, self.stats = new_id(), ledger().storage.lease(), Stats()
        self.heartbeat = Heartbeat(self.id, self.lease)
        self.fetcher = fetcher = Fetcher(self.id, capacity, self.heartbeat)
        self.writer = BatchWriter(fetcher.tokens)
        self.rescuer = Rescuer(self.id, capacity.app_name, self.heartbeat, fetcher, restore_messages)
        self.publisher = Publisher(app, self.id, fetcher.tokens)
        info = partial(capacity.info, self.id)
        self.maintenance = Maintenance(info, self.stats, announce_revocations, fetcher.poll_soon)
        self.is_running = False
        self.writer.on_freed = fetcher.note_freed
        fetcher.on_agenda = self._share_out
        self.heartbeat.active_at = lambda: min(fetcher.last_working_at, self.writer.last_round_at)

    def start(self) -> None:
        self.is_running = True
        for thread in (
            self.heartbeat,
            self.fetcher,
            self.writer,
            self.rescuer,
            self.publisher,
            self.maintenance,
        ):
            thread.start()

    def stop(self, timeout: float, *, leaves_messages: bool) -> None:
        """Write what is left, give back what the worker still holds, and end its lease.

        A worker that `leaves_messages` with the broker keeps its row, for others to find it dead and restore
        them.
        """
        self.is_running = False
        for thread in (self.fetcher, self.rescuer, self.publisher, self.maintenance):
            thread.stop(PATIENCE)
        self.writer.drain(timeout)
        self.writer.stop(PATIENCE)
        self.heartbeat.stop()
        if not (log_errors(self._give_back_all) or leaves_messages or self.rescuer.must_restore):
            log_errors(ledger().fleet.forget, [self.id])
        ledger().storage.close_idle()

    def _share_out(self, agenda: Agenda) -> None:
        self.maintenance.note(agenda)
        if self.heartbeat.has_lease:
            self.publisher.note(self.fetcher.claimer.for_the_broker)

    def _give_back_all(self) -> None:
        for job in ledger().fleet.orphans(self.id, of_the_dead=False):
            ledger().jobs.rescue(job.id, job.token, SHUTDOWN._replace(unconfirmed=True))
        self.stats.write()
