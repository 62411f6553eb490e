"""A broker's message, read into what the ledger needs."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from celery import Celery, Task

from celery_resilient import publishing
from celery_resilient.core.decision import Progress
from celery_resilient.core.identity import HEADER, Stamp, derived_id
from celery_resilient.core.message import Message
from celery_resilient.core.records import Job, Ticket
from celery_resilient.execution import describe

_MOST_RETRIES = 2**30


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
        job_id, retries = self.ticket.stamp.job_id, self.message.headers.get("retries")
        progress = Progress(
            retries=retries if isinstance(retries, int) and 0 <= retries < _MOST_RETRIES else 0,
            expires_at=self.moment(app, "expires"),
        )
        return Job(
            job_id, describe.labels(app, self.message, task, call), job_id, self.ticket.token, progress
        )

    def moment(self, app: Celery, header: str) -> float | None:
        """The time in a header. A message with a malformed one becomes a letter, and needs its job too."""
        if value := self.message.headers.get(header):
            with suppress(Exception):
                return publishing.moment_of(app, value)
        return None


def read(raw: Any, payload: object, queue: str, token: str, worker: str) -> Delivery:
    """`payload` is the decoded body of a message of protocol 1."""
    headers = raw.headers if isinstance(raw.headers, Mapping) else {}
    message = _message(raw, headers, payload, queue)
    redelivered = bool(raw.delivery_info.get("redelivered") or headers.get("redelivered"))
    stamp, may_repeat = Stamp.parse(headers.get(HEADER)), False
    if stamp is None:
        # Kombu's own transports tag each publish, and keep the tag when they restore a message.
        tag = raw.properties.get("delivery_tag")
        stamp, may_repeat = _by_content(message, tag), not (tag or redelivered)
    if stamp.generation == 0 and raw.delivery_info.get("exchange"):
        # An exchange may put one publish on several queues, and each copy is a job.
        stamp = stamp._replace(job_id=derived_id(stamp.job_id, queue))
    return Delivery(Ticket(stamp, token, worker, may_repeat), message, redelivered)


def _message(raw: Any, headers: Mapping[str, Any], payload: object, queue: str) -> Message:
    lasting = publishing.essentials(payload) | publishing.lasting_headers(headers)
    compression = headers.get("compression")
    if raw.errors and compression:  # The body is still as it was sent.
        lasting["compression"], compression = compression, None
    body = raw.body.encode(errors="surrogatepass") if isinstance(raw.body, str) else bytes(raw.body or b"")
    properties = publishing.lasting_properties(raw.properties)
    return Message(lasting, properties, body, raw.content_type, raw.content_encoding, queue, compression)


def _by_content(message: Message, tag: object) -> Stamp:
    headers = message.headers
    return Stamp(
        derived_id(tag, headers.get("id"), headers.get("retries"), hashlib.sha256(message.body).digest())
    )
