"""One boot of a worker: its identity, the jobs that it holds, and its threads."""

import atexit
import itertools
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from celery.concurrency import prefork

from celery_resilient.core.identity import new_id
from celery_resilient.execution import describe
from celery_resilient.ledger import ledger
from celery_resilient.task import tracked_tasks
from celery_resilient.worker.courier import Courier
from celery_resilient.worker.dispatcher import Dispatcher
from celery_resilient.worker.heartbeat import Heartbeat
from celery_resilient.worker.interruptions import SHUTDOWN
from celery_resilient.worker.keeper import Keeper
from celery_resilient.worker.request import Front
from celery_resilient.worker.scribe import Scribe
from celery_resilient.worker.tallies import Tallies
from celery_resilient.worker.threads import contained

_PATIENCE = 2.0
"""Seconds for which a stopping worker waits for a thread that has nothing of value to write."""


class Node:
    courier: Courier

    def __init__(self, worker: Any) -> None:
        self.worker, self.app, self.hostname = worker, worker.app, worker.hostname
        self.id, self.app_name = new_id(), describe.app_name(worker.app)
        self.tasks = tracked_tasks(worker.app)
        self.lease = ledger().storage.lease()
        self.revision: int | None = None
        self.held: WeakValueDictionary[str, Any] = WeakValueDictionary()
        """By token, for as long as Celery or the scribe has them. A running job that is not here is lost."""
        self.backstop_folder: str | None = None
        """Set on the prefork pool alone, whose children can be killed."""
        self.tallies = Tallies()
        self.heartbeat, self.scribe = Heartbeat(self), Scribe(self)
        self.dispatcher, self.keeper = Dispatcher(self), Keeper(self)
        self._tokens = itertools.count()
        self._running = False

    @property
    def slots(self) -> int:
        return int(getattr(self.worker, "max_concurrency", None) or self.worker.concurrency)

    def attach(self, consumer: Any) -> None:
        self.courier = Courier(consumer)
        if isinstance(consumer.pool, prefork.TaskPool):
            self.backstop_folder = str(Path(tempfile.gettempdir(), f"celery-resilient-{self.id}"))

    def next_token(self) -> str:
        return f"{self.id[12:]}-{next(self._tokens):x}"

    def requests(self) -> list[Front]:
        return [held for weak in self.held.valuerefs() if isinstance(held := weak(), Front)]

    def queues(self) -> list[str]:
        return list(self.app.amqp.queues.consume_from)

    def start(self) -> None:
        self._running = True
        for thread in (self.heartbeat, self.scribe, self.keeper, self.dispatcher):
            thread.start()

    def stop(self, *, warm: bool) -> None:
        """Called once the pool has stopped."""
        if not self._running:
            return
        self._running = False
        self.dispatcher.stop(_PATIENCE)
        self.dispatcher.disconnect()
        self.keeper.stop(_PATIENCE)
        broker = self.worker.consumer.connection
        gives_back = bool(broker and broker.connected and self.keeper.has_restored)
        resign = partial(self._resign, self.lease if warm else _PATIENCE, gives_back_messages=gives_back)
        if warm or self.backstop_folder:
            resign()
        else:
            atexit.register(resign)  # Bodies in threads run on until the interpreter exits.

    def _resign(self, patience: float, *, gives_back_messages: bool) -> None:
        self.scribe.drain(patience)
        self.scribe.stop(_PATIENCE)
        self.heartbeat.stop()
        # A worker that leaves jobs or prefetched messages behind keeps its row, for others to find it dead.
        if not contained(self._hand_back) and gives_back_messages:
            contained(ledger().fleet.forget, [self.id])
        ledger().storage.rest()
        if self.backstop_folder:
            shutil.rmtree(self.backstop_folder, ignore_errors=True)

    def _hand_back(self) -> None:
        for stray in ledger().fleet.strays(self.id, self.app_name, of_the_dead=False):
            ledger().jobs.release(stray.token, SHUTDOWN)
        self.tallies.write()
