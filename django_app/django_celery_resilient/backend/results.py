"""Django's `TaskResult`, built from a call, from a message or from a job in the ledger."""

from __future__ import annotations

from typing import Any
from uuid import UUID

from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.base import TaskError

from celery_resilient.core import clock
from celery_resilient.core.decision import Cause
from celery_resilient.core.message import Message
from celery_resilient.core.states import EXECUTING, PENDING, State
from django_celery_resilient import times
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import Attempt, Job, Worker

HEADER = "django_task"
"""Holds what `Task.using` can change, and when the task was enqueued."""

_ENDS_OF_AN_ATTEMPT = (Cause.ERROR, Cause.TIMEOUT, Cause.CRASH, Cause.SHUTDOWN, Cause.RETRY)
_CANCELLED = "celery.exceptions.TaskRevokedError"


def new(
    task: Task[Any, Any], task_id: str, args: Any, kwargs: Any, backend: str, enqueued_at: float
) -> TaskResult[Any, Any]:
    """The result of a call that has not started. Raises `TypeError` for arguments that are not JSON."""
    return TaskResult(
        task=task,
        id=task_id,
        status=TaskResultStatus.READY,
        enqueued_at=times.moment(enqueued_at),
        started_at=None,
        finished_at=None,
        last_attempted_at=None,
        args=args,
        kwargs=kwargs,
        backend=backend,
        errors=[],
        worker_ids=[],
    )


def header(result: TaskResult[Any, Any]) -> dict[str, Any]:
    task = result.task
    return {
        "backend": result.backend,
        "queue_name": task.queue_name,
        "priority": task.priority,
        "run_after": times.epoch(task.run_after),
        "enqueued_at": times.epoch(result.enqueued_at),
    }


def as_sent(
    task: Task[Any, Any], task_id: str, args: Any, kwargs: Any, sent: dict[str, Any] | None
) -> TaskResult[Any, Any]:
    """The result that `enqueue` returned. `sent` is the header, which another producer's message lacks."""
    if sent:
        chosen = {name: sent[name] for name in ("backend", "queue_name", "priority")}
        task = task.using(run_after=times.moment(sent["run_after"]), **chosen)
    return new(task, task_id, args, kwargs, task.backend, sent["enqueued_at"] if sent else clock.now())


def of_job(task: Task[Any, Any], job: Job) -> TaskResult[Any, Any]:
    if job.message is None:  # It was discarded or cancelled.
        result = new(task, job.task_id, [], {}, task.backend, times.epoch(job.created_at))
    else:
        message = Message.unpack(job.message)
        args, kwargs, _ = message.decode() if message.content_type == "application/json" else ([], {}, None)
        result = as_sent(task, job.task_id, args, kwargs, message.headers.get(HEADER))
    last = add_history(result, job.pk)
    state = job.outcome or job.state
    if state in (*EXECUTING, State.SUCCEEDED):
        # Only attempts that did not succeed are in the history.
        hostnames = (
            Worker.objects.using(write_alias()).filter(pk=job.worker).values_list("hostname", flat=True)
        )
        result.worker_ids.append((job.worker and hostnames.first()) or "")
        began = (last.until if last else None) or job.started_at or job.updated_at
        update(result, started_at=result.started_at or began, last_attempted_at=min(began, job.updated_at))
    if state in (*PENDING, *EXECUTING):
        return update(result, status=TaskResultStatus.READY if state in PENDING else TaskResultStatus.RUNNING)
    if state == State.CANCELLED:
        result.errors.append(error(_CANCELLED, f"{_CANCELLED}: the job was cancelled\n"))
    status = TaskResultStatus.SUCCESSFUL if state == State.SUCCEEDED else TaskResultStatus.FAILED
    return update(result, status=status, finished_at=job.updated_at, _return_value=job.result)


def add_history(result: TaskResult[Any, Any], job_id: UUID | str) -> Attempt | None:
    """Add the job's attempts that did not succeed to the result, and return the last of them."""
    ended = list(Attempt.objects.using(write_alias()).filter(job_id=job_id, cause__in=_ENDS_OF_AN_ATTEMPT))
    if not ended:
        return None
    result.worker_ids.extend(each.hostname for each in ended)
    result.errors.extend(error(each.error_type, each.traceback) for each in ended if each.error_type)
    update(result, started_at=ended[0].started_at, last_attempted_at=ended[-1].started_at)
    return ended[-1]


def error(error_type: str, traceback: str) -> TaskError:
    path = error_type if "." in error_type else f"builtins.{error_type}"
    return TaskError(exception_class_path=path, traceback=traceback)


def update(result: TaskResult[Any, Any], **fields: Any) -> TaskResult[Any, Any]:
    """Change a result in place, as Django's own backends do, although its class is frozen."""
    for name, value in fields.items():
        object.__setattr__(result, name, value)
    return result
