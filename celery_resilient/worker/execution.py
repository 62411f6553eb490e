"""What the pool runs for a tracked job: claim it, run it through Celery's tracer, and report back."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from celery import Task
from celery.app import trace
from celery.app.task import Context
from celery.exceptions import Reject, WorkerLostError

from celery_resilient import clock, describe
from celery_resilient.decision import Cause, Reason
from celery_resilient.ledger import ledger
from celery_resilient.ledger.records import Entry, Finished, Job, State
from celery_resilient.outages import patiently
from celery_resilient.worker import backstop, telling
from celery_resilient.worker.delivery import Delivery
from celery_resilient.worker.job_run import JobRun

_STAY_FOR, _STAY_RUNS = 1.0, 10
_CRASHES_IN_TELLING = 3


class Errand(NamedTuple):
    """What the parent knows that the child needs."""

    delivery: Delivery
    revision: int | None = None
    revoked: bool = False
    may_stay: bool = False
    """Several attempts may run back to back, because Celery counts no time or rate limit around them."""
    backstop_folder: str | None = None
    wants_einfo: bool = False
    on_claim: Callable[[], None] | None = None


class Report(NamedTuple):
    """What came of an errand. A duplicate's is empty."""

    finished: Finished | None = None
    waits: tuple[Entry, ...] = ()
    """One for each run that ended in a wait."""
    failure: Entry | None = None
    revoked: str = ""
    """Set to "revoked" or "expired" for a job that is claimed and must not run."""
    result: str | None = None
    runtime: float | None = None
    einfo: Any = None


def execute(task: Task, request: dict[str, Any], payload: tuple[Any, Any, Any], errand: Errand) -> Report:
    """`payload` is the body with its content type and encoding, as Celery's tracer takes them."""
    storage, delivery = ledger(), errand.delivery
    storage.controls.refresh(errand.revision)
    shown = describe.Call(request["args"], request["kwargs"], request["argsrepr"], request["kwargsrepr"])
    job = patiently(
        storage.intake.claim, delivery.ticket, _about_to_start(task, delivery, shown), delivery.message
    )
    if errand.on_claim:
        errand.on_claim()
    if job is None:
        return Report()
    if not job.labels.arguments:  # It was stored by a worker that did not know its task.
        job.labels = delivery.job(task.app, task, shown).labels
        patiently(storage.intake.relabel, job)
    if job.outcome is None and (why := "revoked" if errand.revoked else _expired_unstarted(job)):
        return Report(revoked=why)
    return _run_until_it_waits(task, request, payload, errand, job)


def _run_until_it_waits(
    task: Task, request: dict[str, Any], payload: Any, errand: Errand, job: Job
) -> Report:
    message = errand.delivery.message
    call = describe.Call(
        request["args"], request["kwargs"], *map(message.headers.get, ("argsrepr", "kwargsrepr"))
    )
    killer = backstop.of_process(errand.backstop_folder, os.getpid()) if errand.backstop_folder else None
    waits: list[Entry] = []
    leave_at = time.monotonic() + _STAY_FOR
    while True:
        may_stay = errand.may_stay and len(waits) < _STAY_RUNS
        run = JobRun(task, job, call, errand.delivery, killer, stay_until=leave_at if may_stay else 0)
        failed, result, runtime = _trace(run, request | {"retries": run.number - 1}, payload)
        if run.fenced:
            return Report(waits=tuple(waits))
        if run.entry_made and not run.ending:
            waits.append(run.entry_made)
        if not run.stays:
            break
        job.resumed = True
    einfo = result if failed and (errand.wants_einfo or _is_rejection(result)) else None
    if not run.ending:
        return Report(waits=tuple(waits), einfo=einfo)
    finished = Finished(
        job.id,
        job.token,
        run.ending,
        run.policy.keep_succeeded,
        run.has_steps or bool(job.replays or job.outcome),
    )
    if run.ending is not State.SUCCEEDED:
        return Report(finished, tuple(waits), run.entry_made or _told_again(run, result), einfo=einfo)
    return Report(finished, tuple(waits), result=None if failed else result, runtime=runtime, einfo=einfo)


def _trace(run: JobRun, request: dict[str, Any], payload: Any) -> tuple[int, Any, float | None]:
    task, app = run.task, run.task.app
    if run.job.outcome and run.job.progress.crashes >= run.policy.max_crashes + _CRASHES_IN_TELLING:
        # A hook or a signal receiver kills its process every time.
        run.request = Context(request)
        if run.ending is State.SUCCEEDED:
            run.die_of(WorkerLostError("the process died each time that Celery was told"), Reason.CRASHED)
        return 1, None, None
    telling.watch(task.backend)
    with run.active(), suppress(telling.LeaveTracer):
        if app.use_fast_trace_task:
            return trace.fast_trace_task(task.name, request["id"], request, *payload)
        return trace.trace_task_ret(task.name, request["id"], request, *payload, app=app)
    return 1, None, None


def _about_to_start(task: Task, delivery: Delivery, shown: describe.Call) -> Job:
    if delivery.ticket.stamp.generation:
        return delivery.job(task.app)  # The ledger has the labels.
    return delivery.job(task.app, task, shown)


def _expired_unstarted(job: Job) -> str:
    progress = job.progress
    expired = (
        progress.started_at is None and progress.expires_at is not None and progress.expires_at <= clock.now()
    )
    return "expired" if expired else ""


def _is_rejection(einfo: Any) -> bool:
    return einfo is not None and issubclass(einfo.type, Reject)


def _told_again(run: JobRun, einfo: Any) -> Entry | None:
    error = einfo and getattr(einfo.exception, "exc", einfo.exception)
    return error and Entry(run.number, Cause.ERROR, "", run.now(), failure=run.describe(error))
