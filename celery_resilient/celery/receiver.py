"""What a worker does with each message from the broker: wake the fetcher, store it, or leave it to Celery."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from kombu import Queue
from kombu.common import Broadcast

from celery_resilient.celery import events, oversize, revoking
from celery_resilient.celery.acks import Acks
from celery_resilient.celery.bridge import ConsumerBridge
from celery_resilient.celery.deliveries import Received
from celery_resilient.core.identity import HEADER
from celery_resilient.core.records import NewJob
from celery_resilient.core.states import State
from celery_resilient.execution import calls, describe
from celery_resilient.sending import wakeups
from celery_resilient.worker.services import Services

logger = logging.getLogger("celery_resilient")

Handler = Callable[[Any], object]


class Receiver:
    """Serves one connection of the consumer. All but `_on_written` runs on the consumer's thread."""

    def __init__(self, consumer: Any, services: Services, bridge: ConsumerBridge, acks: Acks) -> None:
        self._consumer, self._services, self._bridge, self._acks = consumer, services, bridge, acks
        self._queue, self._is_broadcast = "", False
        """The queue of the current message, which its exchange and routing key do not identify."""
        self._celery_handler: Handler = lambda raw: None
        services.writer.on_received = self._on_written

    def intercept(self, original: Handler) -> Handler:
        """Return the handler to use in place of Celery's."""
        self._celery_handler, task_consumer = original, self._consumer.task_consumer
        subscribe, on_delivery = task_consumer._basic_consume, task_consumer._receive_callback

        def subscribe_by_name(queue: Queue, *args: Any, **kwargs: Any) -> Any:
            broadcast = is_broadcast(queue, task_consumer.channel)
            task_consumer._receive_callback = partial(self._from_queue, queue.name, broadcast, on_delivery)
            return subscribe(queue, *args, **kwargs)

        task_consumer._basic_consume = subscribe_by_name
        task_consumer.on_decode_error = self._on_decode_error
        return self._receive

    def wake(self, header: object) -> None:
        if wakeup := wakeups.WakeUp.parse(header):
            self._services.fetcher.expect(*wakeup)

    def _from_queue(self, queue: str, broadcast: bool, on_delivery: Handler, raw: Any) -> object:
        self._queue, self._is_broadcast = queue, broadcast
        return on_delivery(raw)

    def _receive(self, raw: Any) -> None:
        headers = raw.headers if isinstance(raw.headers, dict) else {}
        if wakeups.HEADER in headers:
            self.wake(headers[wakeups.HEADER])
            self._acks.add([raw])
        elif wakeups.EVENT_HEADER in headers:
            events.send_scheduled(self._consumer, headers[wakeups.EVENT_HEADER])
            raw.ack()
        else:
            self._receive_whole(Received(self._consumer.app, raw, self._queue))

    def _receive_whole(self, received: Received) -> None:
        if received.ref and received.ref.is_copy:
            self._acks.add([received.raw])
        elif received.is_plain or self._is_broadcast:
            self._leave_to_celery(received)
        elif received.task and revoking.is_revoked(received.message.headers) and received.call():
            received.raw.headers["eta"] = None  # Celery then discards it at once, and not at its ETA.
            self._leave_to_celery(received)
        else:
            self._services.writer.store(received)

    def _on_decode_error(self, raw: Any, error: Exception) -> None:
        if self._is_broadcast:
            self._consumer.on_decode_error(raw, error)
        else:
            self._services.writer.store(Received(self._consumer.app, raw, self._queue))

    def _leave_to_celery(self, received: Received) -> None:
        raw = received.raw
        if isinstance(raw.headers, dict):
            raw.headers.pop(HEADER, None)
            if received.task and not received.is_plain and (call := received.call()):
                raw.headers.update(calls.for_show(received.task, call).reprs)
        self._celery_handler(raw)

    def _on_written(self, stored: list[Received], jobs: list[NewJob], refused: list[Received]) -> None:
        for new in jobs:
            self._services.fetcher.expect(new.state, new.job.labels.lane, new.due_at)
        self._bridge.call(self._answer, stored, jobs, refused)

    def _answer(self, stored: list[Received], jobs: list[NewJob], refused: list[Received]) -> None:
        self._acks.add([received.raw for received in stored])
        for received, new in zip(stored, jobs, strict=True):
            if new.state is State.WAITING and not received.is_redelivered:
                self._announce_eta(received)
        for received in refused:
            if self._acks.is_live(received.raw):
                oversize.run_untracked(self._consumer, self._services.writer, received)

    def _announce_eta(self, received: Received) -> None:
        headers, task = received.message.headers, received.task
        logger.info(
            "Task %s[%s] waits in the ledger until %s", headers.get("task"), headers.get("id"), headers["eta"]
        )
        if task and (call := received.call()):
            fields = describe.received_fields(headers | calls.for_show(task, call).reprs)
            events.send(self._consumer, task, "task-received", **fields)


def is_broadcast(queue: Queue, channel: Any) -> bool:
    """Whether each worker gets its own copy of the queue's messages, which are then no jobs for the fleet."""
    fans_out = queue.exchange is not None and queue.exchange.type == "fanout"
    return isinstance(queue, Broadcast) or (fans_out and getattr(channel, "supports_fanout", False))
