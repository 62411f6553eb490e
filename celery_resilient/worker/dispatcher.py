"""The thread that publishes due jobs."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from kombu import Producer
from kombu.exceptions import OperationalError

from celery_resilient import clock, outages, publishing
from celery_resilient.ledger import ledger
from celery_resilient.ledger.records import Outgoing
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
        self._broker = outages.Outage("The broker")
        self._next_round = math.inf
        self._hold_off = _SHORTEST_ROUND

    def expect(self, due_at: float | None) -> None:
        """This worker has just stored a job, which may be due before the next look at the ledger."""
        if due_at is not None and due_at < self._next_round - _SHORTEST_ROUND:
            self.wake()

    def round(self) -> float:
        self._next_round = math.inf
        agenda = ledger().timers.agenda(self._node.app_name)
        outages.database.over()
        ledger().controls.refresh(agenda.revision)
        self._node.revision = agenda.revision
        now = clock.now()
        self._node.keeper.attend(duty for duty, due_at in agenda.duties.items() if due_at <= now)
        sent = [self._serve(lane) for lane, due_at in agenda.lanes.items() if due_at <= now]
        # A lane that is due and sends nothing is paced, or has its fill of jobs in flight.
        self._hold_off = (
            _SHORTEST_ROUND if any(sent) or not sent else min(2 * self._hold_off, _LONGEST_HOLD_OFF)
        )
        timers = [max(due_at, now + self._hold_off) for due_at in agenda.lanes.values()]
        timers += [
            due_at for duty, due_at in agenda.duties.items() if due_at > now and not duty.startswith("prune")
        ]
        self._next_round = min([now + POLL, *timers])
        time.sleep(_SHORTEST_ROUND)
        return max(self._next_round - clock.now(), 0)

    def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            with suppress(Exception):
                producer.connection.collect()

    def _serve(self, lane: str) -> int:
        if not self._connected():
            return 0
        due = ledger().timers.take(lane)
        unsent = self._publish(due)
        if unsent:
            outages.patiently(ledger().timers.put_back, unsent)
        return len(due) - len(unsent)

    def _connected(self) -> bool:
        if self._producer is None:
            connection = self._node.app.connection_for_write(heartbeat=0)
            try:
                self._producer = Producer(
                    connection.ensure_connection(max_retries=0).default_channel, auto_declare=False
                )
            except Exception as error:
                self._broker.failed(error)
                connection.collect()
        return self._producer is not None

    def _publish(self, due: Sequence[Outgoing]) -> Sequence[Outgoing]:
        """Return what the broker did not take for want of a connection."""
        for index, outgoing in enumerate(due):
            producer: Any = self._producer
            try:
                publishing.send(self._node.app, producer, outgoing)
            except Exception as error:
                self._broker.failed(error)
                self.close()
                # One that the broker itself refuses stays queued, and is tried again at growing intervals.
                is_outage = isinstance(error, (*producer.connection.connection_errors, OperationalError))
                return due[index if is_outage else index + 1 :]
            self._broker.over()
        return ()
