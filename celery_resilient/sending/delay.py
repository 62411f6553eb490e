"""`delay`, `apply_async` and canvas: where possible, the job is in the ledger when the call returns."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from celery import Task
from django.db import Error
from kombu import Producer

from celery_resilient.core.records import NewJob
from celery_resilient.core.states import State
from celery_resilient.execution import calls, coroutines, describe
from celery_resilient.execution.context import current
from celery_resilient.ledger import LedgerUnavailable, is_installed, ledger
from celery_resilient.masking import mask_text
from celery_resilient.outages import retry_until_available
from celery_resilient.sending import wakeups
from celery_resilient.sending.interception import Intercepted, Interceptor, expect_reply

logger = logging.getLogger("celery_resilient")

_BULK = 1000
_HOLD_OFF = 5.0
"""Seconds for which jobs go by the broker after the database has failed, so that no caller waits for it."""


class _Unwritten(NamedTuple):
    task: Task
    intercepted: Intercepted
    new: NewJob


_bulk: ContextVar[list[_Unwritten] | None] = ContextVar("bulk", default=None)
_failed_at = [float("-inf")]


def joins_transaction(task: Task, producer: Any, options: dict[str, Any]) -> bool:
    """Whether to write the job in the caller's transaction, as `delay_on_commit` does.

    That is so for a unique or ordered task, unless the job is a successor, which `send` writes.
    """
    return (
        task.needs_ledger
        and not (_bypasses_ledger(task, producer, options) or _is_successor())
        and (producer is None or _is_on_own_broker(task, producer))
    )


def goes_to_ledger(task: Task, producer: Any, options: dict[str, Any]) -> bool:
    """Whether to write the job now. If not, it goes as a whole message, which a worker stores on receipt."""
    if _bypasses_ledger(task, producer, options):
        return False
    if _is_successor():
        return True
    return (
        task.follows_policy
        and is_installed()
        and ledger().storage.is_configured()
        and time.monotonic() > _failed_at[0] + _HOLD_OFF
        and not (coroutines.loop_is_running() or ledger().storage.open_transactions())
        and (producer is None or _bulk.get() is not None or _is_on_own_broker(task, producer))
    )


def is_part_of_canvas(options: dict[str, Any]) -> bool:
    """Whether the call is a successor. A plain task's has its parent's id, or the reply queue of `freeze`."""
    return _is_successor() or "parent_id" in options or "reply_to" in options


def send(task: Task, apply_async: Callable[[Interceptor], Any], producer: Producer | None) -> Any:
    """Write the job that Celery's `apply_async` builds, and return its result.

    `producer` is the caller's, as in a group. With a small pool, a second one might never come free.
    """
    interceptor = Interceptor()
    result = apply_async(interceptor)
    for intercepted in interceptor.messages:
        expect_reply(task, intercepted.message, producer)
        _write_or_publish(task, intercepted, producer)
    for event in interceptor.events:
        wakeups.in_background(task.app, event.send)
    return result


@contextmanager
def in_bulk(producer: Producer | None) -> Iterator[None]:
    """Write the jobs that the block sends in a few statements, the last of them as the block ends."""
    unwritten: list[_Unwritten] = []
    token = _bulk.set(unwritten)
    try:
        yield
    finally:
        _bulk.reset(token)
        _write(unwritten, producer)


def _write_or_publish(task: Task, intercepted: Intercepted, producer: Producer | None) -> None:
    message = intercepted.message
    if message.needs_broker:
        _publish(task, intercepted, producer)
        return
    build = describe.new_job_without_caller if _is_successor() else describe.new_job
    new = build(task.app, intercepted.job_id, message, task, describe.call_of(message))
    if (bulk := _bulk.get()) is None:
        _write([_Unwritten(task, intercepted, new)], producer)
        return
    bulk.append(_Unwritten(task, intercepted, new))
    if len(bulk) >= _BULK:
        _write([bulk.pop(0) for _ in range(len(bulk))], producer)


def _write(jobs: Sequence[_Unwritten], producer: Producer | None) -> None:
    """Write the jobs, and publish whole those that the database cannot take."""
    try:
        # A successor must be in the ledger before its predecessor is finished, however long that takes.
        written = retry_until_available(_insert, jobs) if _is_successor() else _insert(jobs)
    except (Error, LedgerUnavailable) as error:
        logger.warning(
            "The ledger did not take a job, so it goes by the broker: %s", mask_text(str(error)).strip()
        )
        _failed_at[0], written = time.monotonic(), [False] * len(jobs)
    for job, is_written in zip(jobs, written, strict=True):
        if is_written:
            _announce(job)
        else:
            _publish(job.task, job.intercepted, producer)


def _announce(job: _Unwritten) -> None:
    task, message, new = job.task, job.intercepted.message, job.new
    wakeups.send(task.app, new.job.labels, new.state, new.due_at)
    if new.state is State.WAITING and task.send_events:
        shown = calls.for_show(task, describe.call_of(message))
        wakeups.announce_scheduled(
            task.app, message.queue, describe.received_fields(message.headers | shown.reprs)
        )


def _insert(jobs: Sequence[_Unwritten]) -> list[bool]:
    """Insert the jobs that are not too large for the database, and say of each whether it was."""
    fits = [ledger().storage.fits(len(job.new.message or b"")) for job in jobs]
    if fitting := [job.new for job, it_fits in zip(jobs, fits, strict=True) if it_fits]:
        ledger().jobs.insert(fitting)
    return fits


def _publish(task: Task, intercepted: Intercepted, callers: Producer | None) -> None:
    with task.app.producer_or_acquire(callers) as producer, wakeups.as_operational_errors(producer):
        intercepted.publish.send(producer)


def _bypasses_ledger(task: Task, producer: Any, options: dict[str, Any]) -> bool:
    return bool(
        isinstance(producer, Interceptor) or options.get("connection") or task.app.conf.task_always_eager
    )


def _is_successor() -> bool:
    """Whether the caller is a job that has ended, and is sending what follows it in a canvas."""
    context = current.get()
    return bool(context and context.successor_ids)


def _is_on_own_broker(task: Task, producer: Producer) -> bool:
    return bool(producer.connection.as_uri() == task.app.pool.connection.as_uri())
