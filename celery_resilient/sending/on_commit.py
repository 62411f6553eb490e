"""`delay_on_commit` and `at`: the job is written in its caller's transaction."""

from collections.abc import Callable
from functools import partial
from typing import Any

from celery import Task
from celery.result import AsyncResult
from django.db import transaction

from celery_resilient.core.records import NewJob
from celery_resilient.execution import describe
from celery_resilient.ledger import ledger, transactions
from celery_resilient.sending import wakeups
from celery_resilient.sending.interception import Intercepted, Interceptor, expect_reply, intercept


def send(
    task: Task, args: Any, kwargs: Any, options: dict[str, Any], apply_async: Callable[..., Any] | None = None
) -> AsyncResult:
    result, interceptor = intercept(task, args, kwargs, options, apply_async)
    jobs = [new_job(task, intercepted) for intercepted in interceptor.messages]
    transactions.write(partial(_write, task, jobs, interceptor))
    return result


def new_job(task: Task, intercepted: Intercepted) -> NewJob:
    """The job for a message that has no way but the ledger. Raises `ValueError` if it is too large for that."""
    message, storage = intercepted.message, ledger().storage
    new = describe.new_job(task.app, intercepted.job_id, message, task, describe.call_of(message))
    new.job.labels = new.job.labels._replace(via_broker=message.needs_broker)
    with storage.joined():
        if not storage.fits(size := len(new.message or b"")):
            raise ValueError(
                f"The message for {task.name} has {size:,} bytes, and the ledger's database takes "
                f"{storage.capacity():,}: store the data elsewhere and pass a reference"
            )
    return new


def _write(task: Task, jobs: list[NewJob], interceptor: Interceptor) -> None:
    def announce() -> None:
        for event in interceptor.events:
            wakeups.in_background(task.app, event)
        for new in jobs:
            wakeups.send(task.app, new.job.labels, new.state, new.due_at)
        for intercepted in interceptor.messages:
            expect_reply(task, intercepted.message)

    ledger().jobs.insert(jobs)
    transaction.on_commit(announce, ledger().storage.alias(), robust=True)
