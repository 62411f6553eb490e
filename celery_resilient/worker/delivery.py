"""A broker's message, read into what the ledger needs."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from celery import Celery, Task
from kombu import Queue
from kombu.common import Broadcast

from celery_resilient import describe, publishing
from celery_resilient.decision import Progress
from celery_resilient.identity import HEADER, Stamp, derived_id
from celery_resilient.ledger.records import Job, Ticket
from celery_resilient.message import Message


class Delivery(NamedTuple):
    ticket: Ticket
    message: Message
    redelivered: bool

    @property
    def is_first(self) -> bool:
        """No worker has seen this job before, so the ledger cannot know of it."""
        return self.ticket.stamp.generation == 0 and not self.redelivered

    def job(self, app: Celery, task: Task | None = None, call: describe.Call | None = None) -> Job:
        """The job that the message would create."""
        headers, job_id = self.message.headers, self.ticket.stamp.job_id
        retries = headers.get("retries")
        progress = Progress(
            retries=retries if isinstance(retries, int) and 0 <= retries < 2**30 else 0,
            expires_at=publishing.moment_of(app, headers.get("expires")) if call else None,
        )
        return Job(
            job_id, describe.labels(app, self.message, task, call), job_id, self.ticket.token, progress
        )


def read(raw: Any, payload: object, queue: Queue | str, token: str, worker: str) -> Delivery:
    """`payload` is the decoded body of a message of protocol 1."""
    headers = raw.headers if isinstance(raw.headers, Mapping) else {}
    lasting = publishing.essentials(payload) | publishing.lasting_headers(headers)
    compression = headers.get("compression")
    if raw.errors and compression:
        lasting["compression"], compression = compression, None
    body = raw.body.encode(errors="surrogatepass") if isinstance(raw.body, str) else bytes(raw.body or b"")
    name = queue if isinstance(queue, str) else queue.name
    properties = publishing.lasting_properties(raw.properties)
    message = Message(lasting, properties, body, raw.content_type, raw.content_encoding, name, compression)
    redelivered = bool(raw.delivery_info.get("redelivered"))
    stamp, may_repeat = Stamp.parse(headers.get(HEADER)), False
    if stamp is None:
        # Kombu's own transports tag each publish, and keep the tag when they restore a message.
        tag = raw.properties.get("delivery_tag")
        stamp = Stamp(
            derived_id(tag, lasting.get("id"), lasting.get("retries"), hashlib.sha256(body).digest())
        )
        may_repeat = not (tag or redelivered)
    if stamp.generation == 0 and not isinstance(queue, str) and queue.exchange.type != "direct":
        stamp = Stamp(derived_id(stamp.job_id, name))  # One publish may reach several queues.
    return Delivery(Ticket(stamp, token, worker, may_repeat), message, redelivered)


def queue_of(raw: Any, task_consumer: Any) -> Queue | str:
    """The queue that the message came from, or only its name if it was sent straight there."""
    info = raw.delivery_info
    exchange, routing_key = info.get("exchange"), info.get("routing_key") or ""
    if not exchange:
        return routing_key
    queues = task_consumer.queues
    tagged = [
        queue for queue in queues if task_consumer._active_tags.get(queue.name) == info.get("consumer_tag")
    ]
    bound = [queue for queue in queues if queue.exchange is not None and queue.exchange.name == exchange]
    keyed = [queue for queue in bound if queue.routing_key == routing_key]
    found = next(iter(tagged + keyed + bound), None)
    return routing_key if found is None or found.exchange is None else found


def is_broadcast(queue: Queue | str) -> bool:
    """A broadcast is addressed to one worker's lifetime, so it is no job for the fleet to keep."""
    return isinstance(queue, Broadcast)
