"""Between Kombu's messages and the ledger's jobs: reading a delivery, and making one from a claimed job."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import kombu
from celery import Celery, Task
from celery.exceptions import InvalidTaskError
from kombu import compression

from celery_resilient.core.decision import Cause
from celery_resilient.core.identity import HEADER, KEY_HEADER, JobRef, derived_id, new_id
from celery_resilient.core.message import Message, lasting_headers, lasting_properties, moment_of, parts
from celery_resilient.core.records import Claim, NewJob
from celery_resilient.core.text import label
from celery_resilient.execution import describe
from celery_resilient.execution.calls import Call
from celery_resilient.ledger import ledger

_REDELIVERED_AFTER = (Cause.REQUEUE, Cause.CRASH, Cause.SHUTDOWN)


class Received:
    """A whole message from the broker, on its way into the ledger."""

    def __init__(self, app: Celery, raw: Any, queue: str) -> None:
        self.app, self.raw = app, raw
        headers = raw.headers if isinstance(raw.headers, Mapping) else {}
        payload = None
        if "task" not in headers:
            with suppress(Exception):
                payload = raw.decode()
        self.message = _message(raw, headers, payload, queue)
        self.task: Task | None = app.tasks.get(str(self.message.headers.get("task")))
        self.ref, self.may_repeat = JobRef.parse(headers.get(HEADER)), False
        self.is_redelivered = bool(raw.delivery_info.get("redelivered") or headers.get("redelivered"))
        self._inherited_key = headers.get(KEY_HEADER)

    @property
    def is_plain(self) -> bool:
        """Whether it is for a task that the worker has, and that is not tracked."""
        return self.task is not None and not getattr(self.task, "is_tracked", False)

    def call(self) -> Call | None:
        """Its arguments, if they can be read."""
        with suppress(Exception):
            return checked_call(self.app, self.raw, self.message.headers)
        return None

    def new_job(self) -> NewJob | None:
        """The job that the message makes, or None if it is too large for the ledger's database."""
        new = self.as_job(self.message)
        return new if ledger().storage.fits(len(new.message or b"")) else None

    def as_job(self, message: Message) -> NewJob:
        call = self.task and self.call()
        new = describe.new_job_without_caller(self.app, self._job_id(), message, self.task, call)
        if self.may_repeat:
            new.job.idempotency_key = new_id()
        elif self._inherited_key:
            new.job.idempotency_key = label(self._inherited_key)
        return new

    def _job_id(self) -> str:
        message, raw = self.message, self.raw
        if self.ref:
            job_id = self.ref.job_id
        else:
            # SQS, Pub/Sub and Kombu's own transports give each publish an id that outlasts a redelivery.
            info = raw.delivery_info
            tag = (
                info.get("sqs_message", {}).get("MessageId")
                or info.get("gcpubsub_message", {}).get("message_id")
                or raw.properties.get("delivery_tag")
            )
            self.may_repeat = not (tag or self.is_redelivered)
            content = hashlib.sha256(message.body).digest()
            job_id = derived_id(tag, message.headers.get("id"), message.headers.get("retries"), content)
        # An exchange may put one publish on several queues, and each copy is a job.
        return derived_id(job_id, message.queue) if message.route else job_id


class ClaimedMessage(kombu.Message):
    """A claimed job in the form that Celery's strategy takes. No broker waits for its ack."""

    def __init__(self, claim: Claim, accept: Any) -> None:
        job, self.stored = claim.job, claim.message()
        message, self.job = self.stored, job
        is_first_run = not (job.recorded_attempts or job.replays)
        exchange, routing_key = message.route if message.route and is_first_run else ("", job.labels.queue)
        headers = message.headers | {"retries": job.progress.failures + job.progress.retries}
        super().__init__(
            message.body,
            content_type=message.content_type,
            content_encoding=message.content_encoding,
            delivery_info={
                "exchange": exchange,
                "routing_key": routing_key,
                "redelivered": claim.waited_for in _REDELIVERED_AFTER,
            },
            properties=message.properties,
            headers=headers,
            accept=accept,
        )
        if message.compression:  # Set afterwards, because the body is inflated already.
            headers["compression"] = compression.get_encoder(message.compression)[1]
        if job.replays:
            headers["expires"] = None

    def ack(self, multiple: bool = False) -> None:
        pass

    def reject(self, requeue: bool = False) -> None:
        pass


def checked_call(app: Celery, raw: Any, headers: Mapping[str, Any]) -> Call:
    """The message's arguments. Celery's own strategy lets some malformed messages end the worker."""
    if raw.errors:
        raise InvalidTaskError(f"the message cannot be inflated: {raw.errors[0][1]!r}")
    payload = raw.payload
    try:
        args, kwargs, canvas = parts(payload)
        if not (isinstance(args, list | tuple) and isinstance(kwargs, dict) and isinstance(canvas, dict)):
            raise TypeError("its body is not [args, kwargs, embed]")
        if not (isinstance(headers["id"], str) and isinstance(headers["task"], str)):
            raise TypeError("its id or its task's name is not text")
        hard, soft = headers.get("timelimit") or (None, None)
        if not (isinstance(hard or 0, int | float) and isinstance(soft or 0, int | float)):
            raise TypeError("its time limits are not numbers")
        for name in ("eta", "expires"):
            moment_of(app, headers.get(name))
    except Exception as error:
        raise InvalidTaskError(f"the message is malformed: {type(error).__name__}: {error}") from error
    return Call(args, kwargs, headers.get("argsrepr"), headers.get("kwargsrepr"))


def _message(raw: Any, headers: Mapping[str, Any], payload: object, queue: str) -> Message:
    lasting, compressed_as = lasting_headers(headers, payload), headers.get("compression")
    if raw.errors and compressed_as:  # The body is still as it was sent.
        lasting["compression"], compressed_as = compressed_as, None
    body = raw.body.encode(errors="surrogatepass") if isinstance(raw.body, str) else bytes(raw.body or b"")
    exchange = raw.delivery_info.get("exchange")
    route = [exchange, raw.delivery_info.get("routing_key")] if exchange else None
    properties = lasting_properties(raw.properties)
    return Message(
        lasting, properties, body, raw.content_type, raw.content_encoding, queue, compressed_as, route
    )
