"""`delay_on_commit` and `at`: the job is written in its caller's transaction."""

from collections.abc import Callable
from functools import partial
from typing import Any

from celery import Task
from celery.result import AsyncResult
from django.db import InterfaceError, OperationalError, transaction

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
    # A caller that chose the task id will look for it, so its call is a job even if it is a duplicate.
    may_drop = len(jobs) == 1 and jobs[0].job.uniqueness and not options.get("task_id")
    if may_drop and not ledger().storage.open_transactions():
        return _add_unique(task, jobs[0], interceptor, result)
    write = partial(_write, task, jobs, interceptor)
    try:
        transactions.write(write)
    except (InterfaceError, OperationalError):
        if ledger().storage.open_transactions():
            raise
        # The server may have closed the connection while it was idle, as between two of beat's calls.
        transactions.write(write)
    return result


def new_job(task: Task, intercepted: Intercepted) -> NewJob:
    """The job for a message that has no way but the ledger.

    Raises `ValueError` if it is too large for that.
    """
    message, storage = intercepted.message, ledger().storage
    new = describe.new_job(task.app, intercepted.job_id, message, task, describe.call_of(message))
    new.job.labels = new.job.labels._replace(via_broker=message.needs_broker)
    if message.needs_broker:
        new.job.uniqueness = None  # The job that a worker makes of the published message has it.
    with storage.joined():
        if not storage.fits(size := len(new.message or b"")):
            raise ValueError(
                f"The message for {task.name} has {size:,} bytes, and the ledger's database takes "
                f"{storage.capacity():,}: store the data elsewhere and pass a reference"
            )
    return new


def _add_unique(task: Task, new: NewJob, interceptor: Interceptor, result: AsyncResult) -> AsyncResult:
    with ledger().storage.joined():
        standing = ledger().uniqueness.add(new)
    if standing != new.job.labels.task_id:
        return task.AsyncResult(standing)
    _after_commit(partial(_announce, task, [new], interceptor))
    return result


def _write(task: Task, jobs: list[NewJob], interceptor: Interceptor) -> None:
    ledger().jobs.insert(jobs)
    if any(new.job.uniqueness for new in jobs):
        _after_commit(partial(_merge, jobs))
    _after_commit(partial(_announce, task, jobs, interceptor))


def _after_commit(action: Callable[[], None]) -> None:
    def hook() -> None:  # Django logs a robust hook's error by the hook's name, which a partial lacks.
        action()

    transaction.on_commit(hook, ledger().storage.alias(), robust=True)


def _merge(jobs: list[NewJob]) -> None:
    with ledger().storage.joined():
        ledger().uniqueness.merge([new.job for new in jobs])


def _announce(task: Task, jobs: list[NewJob], interceptor: Interceptor) -> None:
    for event in interceptor.events:
        wakeups.in_background(task.app, event.send)
    for new in jobs:
        wakeups.send(task.app, new.job.labels, new.state, new.due_at)
    for intercepted in interceptor.messages:
        expect_reply(task, intercepted.message)
