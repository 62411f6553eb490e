"""`task.now()`: a few quick tries in the caller, and then the background."""

import logging
from dataclasses import replace
from functools import partial
from time import sleep
from typing import Any

from celery import Task
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.result import AsyncResult
from django.db import Error

from celery_resilient.core import clock
from celery_resilient.core.decision import GiveUp
from celery_resilient.core.identity import Stamp, new_id
from celery_resilient.core.records import Finished, Outgoing, State
from celery_resilient.execution import coroutines, timeouts
from celery_resilient.ledger import ledger
from celery_resilient.run import Halt
from celery_resilient.sending import outbox
from celery_resilient.sending.caller_run import CallerRun
from celery_resilient.signals import Event, announce, job_retrying

logger = logging.getLogger("celery_resilient")

_PAUSES = (0.2, 0.6, None)
"""The longest wait after each try."""


class _Unwatched(AsyncResult):
    """A job in the background of a project with no result backend, where Celery's `ready` would raise."""

    def ready(self) -> bool:
        return False


def run(task: Task, args: Any, kwargs: Any) -> AsyncResult:
    if coroutines.loop_is_running():
        raise RuntimeError("now() would block the event loop: use `await sync_to_async(task.now)(...)`")
    later, [message] = outbox.build(task, args, kwargs, {})
    if isinstance(task.backend, DisabledBackend):
        later = _Unwatched(later.id, app=task.app)
    job = replace(outbox.job_of(task, message), token=new_id())
    for longest in _PAUSES:
        tried = CallerRun(task, job, outbox.call_of(message), message)
        result = _apply(tried)
        halt = tried.halted
        if tried.fenced:
            break
        if halt is None or isinstance(halt.decision, GiveUp):
            return _end(tried, result, later)
        job.progress = halt.decision.progress
        if (pause := tried.pause_within(longest)) is None:
            outbox.write(partial(_hand_over, tried, halt))
            break
        outbox.write(partial(_note, tried, halt, clock.now() + pause))
        sleep(pause)
    return later


def _apply(tried: CallerRun) -> AsyncResult:
    """Through Celery's tracer, so that the task's hooks and signals see a try as they see any attempt."""
    headers = tried.message.headers
    tried.catch_up()
    unlimited = timeouts.current.set(None)
    try:
        with tried.active():
            return tried.task.apply(
                *tried.call[:2],
                task_id=headers["id"],
                retries=tried.number - 1,
                headers=Context(headers).headers,
                throw=False,
            )
    finally:
        timeouts.current.reset(unlimited)


def _end(tried: CallerRun, result: AsyncResult, later: AsyncResult) -> AsyncResult:
    if not tried.has_broken_transaction:
        outbox.write(partial(_close, tried, State.FAILED if result.failed() else State.SUCCEEDED))
    if result.failed():
        raise result.result
    return result if result.successful() else later


def _note(tried: CallerRun, halt: Halt, until: float | None) -> None:
    with ledger().storage.atomic():
        if tried.hold():
            ledger().jobs.again(tried.job, halt.entry._replace(until=until), halt.checkpoint)


def _hand_over(tried: CallerRun, halt: Halt) -> None:
    task, job, message = tried.task, tried.job, halt.message or tried.message
    if halt.message:
        rewritten = outbox.job_of(task, message)
        job.labels = rewritten.labels
        job.progress = replace(job.progress, expires_at=rewritten.progress.expires_at)
    with ledger().storage.atomic():
        generation = tried.hold()
        if generation and halt.message:
            ledger().intake.relabel(job)
        if generation and ledger().jobs.wait(job, halt.entry, halt.message, halt.checkpoint):
            outgoing = Outgoing(Stamp(job.id, generation + 1), message.with_headers(retries=tried.number - 1))
            outbox.post_on_commit(task, outgoing, halt.entry.until or 0)
    announce(job_retrying, Event.of(job, halt.entry.cause, halt.entry))


def _close(tried: CallerRun, state: State) -> None:
    """The caller has the outcome, so a ledger that cannot record it must not take its place."""
    job = tried.job
    finished = Finished.of(job, state, tried.policy.keep_succeeded, has_steps=tried.may_have_steps)
    try:
        with ledger().storage.atomic():
            if tried.halted:
                job.progress = tried.halted.decision.progress
                _note(tried, tried.halted, None)
            if not job.resumed:
                ledger().outbox.note_finished(job, finished)
            elif tried.hold():
                ledger().outbox.close(finished)
    except Error as error:
        logger.warning("The end of %s was not recorded: %s", job.labels.task_name, tried.shown(repr(error)))
