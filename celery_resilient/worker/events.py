"""The events by which Flower follows a tracked job."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from celery_resilient.core.decision import Cause
from celery_resilient.core.records import AttemptRecord
from celery_resilient.execution import describe
from celery_resilient.masking import mask_text
from celery_resilient.worker.execution import Report

if TYPE_CHECKING:
    from celery_resilient.worker.request import Front


def send_for(request: "Front", report: Report) -> None:
    """Send what Flower would have seen, had each attempt come by its own message, up to a failure."""
    eventer = request.eventer
    # A worker without `-E` has an eventer too, for its heartbeats.
    if not (eventer and eventer.enabled and (not eventer.groups or "task" in eventer.groups)):
        return
    headers = request.request_dict
    for index, entry in enumerate(report.waits, 1):
        request.send_event("task-retried", **failure_fields(entry))
        if index < len(report.waits) or report.finished:
            spent = entry.cause in (Cause.ERROR, Cause.TIMEOUT, Cause.RETRY) and not entry.step
            headers["retries"] = headers.get("retries", 0) + spent
            request.send_event("task-received", **received_fields(headers))
            request.send_event("task-started")
    if report.result is not None:
        result = mask_text(report.result, _secrets_of(request))
        request.send_event("task-succeeded", result=result, runtime=report.runtime)


def received_fields(headers: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `task-received` event."""
    return {name: headers.get(name) for name in ("root_id", "parent_id", "eta", "expires")} | {
        "name": headers.get("shadow") or headers["task"],
        "args": headers["argsrepr"],
        "kwargs": headers["kwargsrepr"],
        "retries": headers.get("retries", 0),
    }


def failure_fields(entry: AttemptRecord) -> dict[str, str]:
    """The fields of a `task-retried` or `task-failed` event, with the decision and a masked error."""
    failure = entry.failure
    error = failure.error_type and f"{failure.error_type}({failure.error_message!r})"
    step, why = entry.step and f"step {entry.step!r}", entry.why
    if entry.until:
        why += f"; next run at {datetime.fromtimestamp(entry.until, UTC):%Y-%m-%d %H:%M:%S} UTC"
    return {"exception": ": ".join(filter(None, (step, why, error))), "traceback": failure.traceback}


def _secrets_of(request: "Front") -> list[str]:
    as_sent = request.delivery.message.headers
    call = describe.Call(request.args, request.kwargs, as_sent.get("argsrepr"), as_sent.get("kwargsrepr"))
    return describe.secrets_of(request.task, call)
