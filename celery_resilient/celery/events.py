"""The events by which Flower follows a tracked job."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from celery import Task
from celery.worker.request import Request

from celery_resilient.celery.pool_entry import Report
from celery_resilient.core import clock, codec
from celery_resilient.core.decision import Cause
from celery_resilient.core.message import moment_of
from celery_resilient.core.records import AttemptRecord
from celery_resilient.execution import describe
from celery_resilient.execution.calls import Call
from celery_resilient.execution.secrets import JobSecrets
from celery_resilient.masking import MASK, mask_result


def send(consumer: Any, task: Task, kind: str, **fields: Any) -> None:
    """Send an event for a job that has no request."""
    events = consumer.event_dispatcher
    if events and events.enabled and task.send_events:
        events.send(kind, **fields)


def send_scheduled(consumer: Any, header: str) -> None:
    """Send the `task-received` event that a sender asked for, unless the job is due by now."""
    with suppress(ValueError, LookupError, TypeError):
        fields = codec.loads(header)
        if (moment_of(consumer.app, fields["eta"]) or 0) > clock.now():
            send(consumer, consumer.app.tasks.get(fields["name"], Task), "task-received", **fields)


def send_for(request: Request, report: Report) -> None:
    """Send what Flower would have seen, had each attempt come by its own message, up to a failure."""
    eventer = request.eventer
    # A worker without `-E` has an eventer too, for its heartbeats.
    if not (eventer and eventer.enabled and (not eventer.groups or "task" in eventer.groups)):
        return
    if not request.task.send_events:
        return
    headers = request.request_dict
    for index, record in enumerate(report.waits, 1):
        request.send_event("task-retried", **failure_fields(record))
        if index < len(report.waits) or report.finished:
            spent = record.cause in (Cause.ERROR, Cause.TIMEOUT, Cause.RETRY) and not record.step
            headers["retries"] = headers.get("retries", 0) + spent
            eventer.send("task-received", **describe.received_fields(headers))
            request.send_event("task-started")
    if report.result is not None:
        result = MASK if report.result != "None" and _has_secrets(request) else mask_result(report.result)
        request.send_event("task-succeeded", result=result, runtime=report.runtime)


def failure_fields(record: AttemptRecord) -> dict[str, str]:
    """The fields of a `task-retried` or `task-failed` event, with the decision and a masked error."""
    info = record.error
    error = info.error_type and f"{info.error_type}({info.error_message!r})"
    step, why = record.step and f"step {record.step!r}", record.why
    if record.until:
        why += f"; next run at {datetime.fromtimestamp(record.until, UTC):%Y-%m-%d %H:%M:%S} UTC"
    return {"exception": ": ".join(filter(None, (step, why, error))), "traceback": info.traceback}


def _has_secrets(request: Request) -> bool:
    as_sent = request.message.stored.headers
    call = Call(request.args, request.kwargs, as_sent.get("argsrepr"), as_sent.get("kwargsrepr"))
    return JobSecrets(request.task, lambda: call).exist
