"""Messages that the ledger's database cannot take. Plain Celery runs them, and a failure leaves a letter."""

import logging
from functools import partial
from typing import Any

from celery.exceptions import Ignore, InvalidTaskError, NotRegistered, Reject, Retry
from celery.utils.imports import symbol_by_name
from celery.worker.request import Request

from celery_resilient.celery import strategies
from celery_resilient.celery.deliveries import Received
from celery_resilient.core.decision import Reason
from celery_resilient.core.message import Message
from celery_resilient.core.text import label
from celery_resilient.execution import calls, unrunnable
from celery_resilient.execution.secrets import JobSecrets
from celery_resilient.worker.writer import BatchWriter

logger = logging.getLogger("celery_resilient")

_WHY = "the message is too large or too odd for the ledger's database, so it was not kept"


def run_untracked(consumer: Any, writer: BatchWriter, received: Received) -> None:
    task, raw, headers = received.task, received.raw, received.message.headers
    call = task and received.call()
    if task is None or call is None:
        unknown = task is None
        error = (
            NotRegistered(headers.get("task")) if unknown else InvalidTaskError("the message is malformed")
        )
        _dead_letter(writer, received, Reason.UNREGISTERED if unknown else Reason.UNDECODABLE, None, error)
        (consumer.on_unknown_task if unknown else consumer.on_invalid_task)(None, raw, error)
        return
    logger.error("Task %s[%s] runs untracked: %s", task.name, headers["id"], _WHY)
    raw.headers.update(calls.for_show(task, call).reprs)
    raw.on_final_error = partial(
        _dead_letter, writer, received, Reason.PERMANENT, JobSecrets(task, lambda: call)
    )
    own = symbol_by_name(task.Request)
    request_class = _Untracked if own is Request else type("Request", (_Untracked, own), {})
    answers = (partial(consumer.call_soon, answer) for answer in (raw.ack_log_error, raw.reject_log_error))
    strategy = strategies.with_request(consumer, task, request_class, consumer.on_task_request)
    strategies.call(strategy, consumer, raw, *answers)


def _dead_letter(
    writer: BatchWriter, received: Received, reason: Reason, secrets: JobSecrets | None, error: BaseException
) -> None:
    """Make a letter of what the ledger can keep, which is not enough for a replay."""
    headers = {name: label(received.message.headers.get(name) or "") for name in ("id", "task")}
    new = received.as_job(Message(headers, {}, b"", None, None, received.message.queue))
    new.job.labels = new.job.labels._replace(replayable=False)
    writer.call(
        unrunnable.store_as_dead_letter, new, reason, secrets.error_info(error) if secrets else error, _WHY
    )


class _Untracked(Request):
    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> None:
        super().on_failure(exc_info, *args, **kwargs)
        error = getattr(exc_info.exception, "exc", exc_info.exception)
        requeued = isinstance(error, Reject) and error.requeue
        if not (requeued or isinstance(error, (Retry, Ignore, *self.task.throws))):
            self.message.on_final_error(error)
