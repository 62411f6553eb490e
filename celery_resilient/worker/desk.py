"""What the consumer's thread can do with a message without waiting for the database."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from kombu.exceptions import MessageStateError

from celery_resilient.core import clock
from celery_resilient.core.decision import Cause
from celery_resilient.core.records import Parcel
from celery_resilient.execution import describe
from celery_resilient.ledger import ledger
from celery_resilient.outages import retry_until_available
from celery_resilient.worker import delivery as deliveries
from celery_resilient.worker import revoking
from celery_resilient.worker.delivery import Delivery
from celery_resilient.worker.scribe import Parking
from celery_resilient.worker.sources import Source

if TYPE_CHECKING:
    from celery_resilient.worker.node import Node

logger = logging.getLogger("celery_resilient")

Handler = Callable[..., Any]


class Desk:
    def __init__(self, node: "Node", consumer: Any) -> None:
        self.node, self.consumer, self.source = node, consumer, Source()
        self._capacity = retry_until_available(ledger().storage.capacity)
        ledger().storage.rest()

    def read(self, raw: Any, payload: object) -> Delivery:
        return deliveries.read(raw, payload, self.source.name, self.node.next_token(), self.node.id)

    def is_oversize(self, delivery: Delivery) -> bool:
        return not delivery.ticket.stamp.generation and delivery.message.exceeds(self._capacity)

    def is_early(self, delivery: Delivery) -> bool:
        """Whether it should wait in the ledger for its ETA. What the ledger sends is due."""
        eta = None if delivery.ticket.stamp.generation else delivery.moment(self.node.app, "eta")
        return bool(eta and eta > clock.now() and not revoking.is_revoked(delivery.message.headers))

    def park(
        self, raw: Any, delivery: Delivery, task: Any = None, shown: describe.Call | None = None
    ) -> None:
        app, headers = self.node.app, delivery.message.headers
        logger.info(
            "Task %s[%s] waits in the ledger until %s", headers["task"], headers.get("id"), headers["eta"]
        )

        def parcel() -> Parcel:
            job = delivery.job(app, task, shown)
            until = min(filter(None, (delivery.moment(app, "eta"), job.progress.expires_at)))
            return Parcel(job, delivery.message, until, Cause.ETA, delivery.ticket.may_repeat)

        def acknowledge() -> None:
            self.node.courier.call(self.ack, raw)
            self.node.courier.flush()

        self.node.scribe.park(Parking(parcel, acknowledge))

    def write(self, delivery: Delivery, write: Handler, *args: Any) -> None:
        """Have the scribe make a call that claims the message's job."""
        # While it is held, the keeper does not take the job for one that this worker has lost.
        self.node.held[delivery.ticket.token] = call = partial(write, *args)
        self.node.scribe.call(call, call)

    def ack(self, raw: Any) -> None:
        with suppress(MessageStateError):
            raw.ack_log_error(logger, self.consumer.connection_errors)

    def send_event(self, task: Any, kind: str, **fields: Any) -> None:
        events = self.consumer.event_dispatcher
        if events and events.enabled and task.send_events:
            events.send(kind, **fields)
