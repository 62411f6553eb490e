"""The thread that publishes due jobs."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from kombu import Producer
from kombu.exceptions import OperationalError

from celery_resilient import outages, publishing
from celery_resilient.core import clock
from celery_resilient.core.records import Agenda, Outgoing
from celery_resilient.ledger import ledger
from celery_resilient.worker.threads import Loop

if TYPE_CHECKING:
    from celery_resilient.worker.node import Node

POLL = 0.5
_SHORTEST_ROUND = 0.02
_LONGEST_HOLD_OFF = 0.2


class Dispatcher(Loop):
    def __init__(self, node: "Node") -> None:
        super().__init__()
        self._node = node
        self._producer: Producer | None = None
        self._outage_errors: tuple[type[Exception], ...] = ()
        self._is_stale = False
        self._next_round = math.inf
        self._hold_off = _SHORTEST_ROUND

    def expect(self, due_at: float | None) -> None:
        """This worker has just stored a job, which may be due before the next look at the ledger."""
        if due_at is not None and due_at < self._next_round - _SHORTEST_ROUND:
            self.wake()

    def reconnect(self) -> None:
        """The consumer has lost the broker once. A connection from before may swallow a message."""
        self._is_stale = True

    def round(self) -> float:
        self._next_round = math.inf
        agenda = ledger().timers.agenda(self._node.app_name)
        outages.database.over()
        ledger().controls.refresh(agenda.revision)
        self._node.revision = agenda.revision
        now = clock.now()
        self._node.keeper.attend(duty for duty, due_at in agenda.duties.items() if due_at <= now)
        sent = [self._serve(lane) for lane, due_at in agenda.lanes.items() if due_at <= now]
        self._plan(agenda, now, is_blocked=bool(sent) and not any(sent))
        time.sleep(_SHORTEST_ROUND)
        return max(self._next_round - clock.now(), 0)

    def disconnect(self) -> None:
        self._is_stale = False
        producer, self._producer = self._producer, None
        if producer:
            with suppress(Exception):
                producer.connection.collect()

    def _plan(self, agenda: Agenda, now: float, *, is_blocked: bool) -> None:
        """Lanes that are due and send nothing are blocked: paced, or with their fill of jobs in flight."""
        self._hold_off = min(2 * self._hold_off, _LONGEST_HOLD_OFF) if is_blocked else _SHORTEST_ROUND
        lanes = [max(due_at, now + self._hold_off) for due_at in agenda.lanes.values()]
        duties = [at for duty, at in agenda.duties.items() if at > now and not duty.startswith("prune")]
        self._next_round = min([now + POLL, *lanes, *duties])

    def _serve(self, lane: str) -> int:
        if not self._connected():
            return 0
        due = ledger().timers.take(lane)
        unsent = self._publish(due)
        if unsent:
            outages.retry_until_available(ledger().timers.put_back, unsent)
        return len(due) - len(unsent)

    def _connected(self) -> bool:
        if self._is_stale:
            self.disconnect()
        if self._producer is None:
            connection = self._node.app.connection_for_write(heartbeat=0)
            self._outage_errors = (*connection.connection_errors, OperationalError)
            try:
                channel = connection.ensure_connection(max_retries=0).default_channel
                self._producer = Producer(channel, auto_declare=False)
            except Exception as error:
                outages.broker.failed(error)
                connection.collect()
        return self._producer is not None

    def _publish(self, due: Sequence[Outgoing]) -> Sequence[Outgoing]:
        """Return what the broker did not take for want of a connection."""
        for index, outgoing in enumerate(due):
            try:
                publishing.send(self._node.app, self._producer, outgoing)
            except Exception as error:
                outages.broker.failed(error)
                self.disconnect()
                # One that the broker itself refuses stays queued, and is tried again at growing intervals.
                return due[index if isinstance(error, self._outage_errors) else index + 1 :]
            outages.broker.over()
        return ()
