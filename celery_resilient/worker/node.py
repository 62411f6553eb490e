"""One boot of a worker: its identity, the jobs that it holds, and its threads."""

import atexit
import itertools
import shutil
import tempfile
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from celery.concurrency import prefork, solo

from celery_resilient import describe
from celery_resilient.decision import Cause
from celery_resilient.identity import new_id
from celery_resilient.ledger import ledger
from celery_resilient.ledger.records import Interruption
from celery_resilient.task import tracked_tasks
from celery_resilient.worker.courier import Courier
from celery_resilient.worker.dispatcher import Dispatcher
from celery_resilient.worker.heartbeat import Heartbeat
from celery_resilient.worker.keeper import Keeper
from celery_resilient.worker.request import Front
from celery_resilient.worker.scribe import Scribe
from celery_resilient.worker.threads import contained

_NEVER = 365 * 86400.0


class Node:
    courier: Courier

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self.app, self.hostname = worker.app, worker.hostname
        self.id, self.app_name, self.tasks = (
            new_id(),
            describe.app_name(worker.app),
            tracked_tasks(worker.app),
        )
        self.lease = ledger().storage.lease()
        self.revision: int | None = None
        self.held: WeakValueDictionary[str, Any] = WeakValueDictionary()
        """By token, for as long as Celery or the scribe has them. A running job that is not here is lost."""
        self.backstop_folder: str | None = None
        """Set on the prefork pool alone, whose children can be killed."""
        self.is_solo = False
        self.scribe, self.dispatcher, self.keeper = Scribe(self), Dispatcher(self), Keeper(self)
        self.heartbeat = Heartbeat(self)
        self._tokens = itertools.count()
        self._running = False

    @property
    def slots(self) -> int:
        return int(self._worker.concurrency)

    @property
    def no_limits(self) -> tuple[float | None, float | None]:
        """Celery's time limits for a job whose policy has a timeout. None would mean the pool's own."""
        return self._worker.time_limit and _NEVER, self._worker.soft_time_limit and _NEVER

    def attach(self, consumer: Any) -> None:
        self.is_solo = isinstance(consumer.pool, solo.TaskPool)
        if isinstance(consumer.pool, prefork.TaskPool):
            self.backstop_folder = str(Path(tempfile.gettempdir(), f"celery-resilient-{self.id}"))
        self.courier = Courier(consumer, is_solo=self.is_solo)

    def next_token(self) -> str:
        return f"{self.id[12:]}-{next(self._tokens):x}"

    def requests(self) -> list[Front]:
        return [held for weak in self.held.valuerefs() if isinstance(held := weak(), Front)]

    def queues(self) -> list[str]:
        return list(self.app.amqp.queues.consume_from)

    def start(self) -> None:
        if not self._running:
            self._running = True
            for thread in (self.heartbeat, self.scribe, self.keeper, self.dispatcher):
                thread.start()

    def stop(self, *, warm: bool) -> None:
        """Called once the pool has stopped."""
        if not self._running:
            return
        self._running = False
        self.dispatcher.stop(patience=2)
        self.dispatcher.close()
        self.keeper.stop(patience=2)
        if warm or self.backstop_folder:
            self._resign(patience=self.lease if warm else 2)
        else:
            atexit.register(self._resign, patience=2)  # Bodies in threads run on until the interpreter exits.

    def _resign(self, patience: float) -> None:
        self.scribe.drain(patience)
        self.scribe.stop(patience=1)
        self.heartbeat.stop()
        contained(self._hand_back)
        ledger().storage.rest()
        if self.backstop_folder:
            shutil.rmtree(self.backstop_folder, ignore_errors=True)

    def _hand_back(self) -> float:
        fleet = ledger().fleet
        for token, _ in fleet.strays(self.id, self.app_name, of_the_dead=False):
            ledger().jobs.release(token, Interruption(Cause.SHUTDOWN, "its worker was shut down"))
        self.keeper.write_tallies()
        fleet.forget([self.id])
        return 0
