"""`task.now()`: a few quick tries in the caller, and then the background."""

from dataclasses import replace
from functools import partial
from typing import Any

from celery import Task
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.result import AsyncResult
from django.db import transaction

from celery_resilient.core.identity import new_id
from celery_resilient.core.states import State
from celery_resilient.execution import coroutines, executor, timeouts
from celery_resilient.execution.inline import InlineContext
from celery_resilient.sending import on_commit, wakeups
from celery_resilient.sending.interception import intercept


class _Unwatched(AsyncResult):
    """A job in the background of a project with no result backend, where Celery's `ready` would raise."""

    def ready(self) -> bool:
        return False


def run(task: Task, args: Any, kwargs: Any) -> AsyncResult:
    if coroutines.loop_is_running():
        raise RuntimeError("now() would block the event loop: use `await sync_to_async(task.now)(...)`")
    if task.needs_ledger:
        return _in_background(task, on_commit.send(task, args, kwargs, {}))
    sent, interceptor = intercept(task, args, kwargs, {})
    later = _in_background(task, sent)
    [intercepted] = interceptor.messages
    job = replace(on_commit.new_job(task, intercepted).job, token=new_id(), inline=True)
    context = InlineContext(task, job, intercepted.message)
    unlimited = timeouts.current.set(None)
    try:
        result = executor.execute(context, partial(_apply, context))
    finally:
        timeouts.current.reset(unlimited)
        context.leave()
    if context.in_background and (stop := context.attempt.stopped):
        wake = partial(wakeups.send, task.app, job.labels, State.WAITING, stop.record.until or 0)
        transaction.on_commit(wake, context.ledger.storage.alias())
    if context.in_background or context.fenced:
        return later
    context.finish(State.FAILED if result.failed() else State.SUCCEEDED)
    if result.failed():
        raise result.result
    return result if result.successful() else later


def _in_background(task: Task, sent: AsyncResult) -> AsyncResult:
    return _Unwatched(sent.id, app=task.app) if isinstance(task.backend, DisabledBackend) else sent


def _apply(context: InlineContext) -> AsyncResult:
    """Make one try through Celery's tracer, so that hooks and signals see it as they see any attempt."""
    headers = context.message.headers
    args, kwargs, _ = context.message.decode()
    context.refresh_controls()
    return context.task.apply(
        args,
        kwargs,
        task_id=headers["id"],
        retries=context.number - 1,
        headers=Context(headers).headers,
        throw=False,
    )
