"""What the pool runs for a tracked job: claim it, run it through Celery's tracer, and report back."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from celery import Task
from celery.app.task import Context
from celery.exceptions import Reject, WorkerLostError

from celery_resilient.core import clock
from celery_resilient.core.decision import Cause, Reason
from celery_resilient.core.records import AttemptRecord, Finished, Job, State
from celery_resilient.execution import describe
from celery_resilient.ledger import ledger
from celery_resilient.outages import retry_until_available
from celery_resilient.worker import hard_kill, telling, tracer
from celery_resilient.worker.delivery import Delivery
from celery_resilient.worker.job_run import JobRun
from celery_resilient.worker.tracer import Trace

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
    waits: tuple[AttemptRecord, ...] = ()
    """One for each run that ended in a wait."""
    failure: AttemptRecord | None = None
    revoked: str = ""
    """Set to "revoked" or "expired" for a job that is claimed and must not run."""
    result: str | None = None
    runtime: float | None = None
    einfo: Any = None


def execute(task: Task, request: dict[str, Any], payload: tuple[Any, Any, Any], errand: Errand) -> Report:
    """`payload` is the body with its content type and encoding, as Celery's tracer takes them."""
    ledger().controls.refresh(errand.revision)
    job = _claim(task, request, errand)
    if job is None:
        return Report()
    if job.outcome is None and (why := "revoked" if errand.revoked else _expired_unstarted(job)):
        return Report(revoked=why)
    waits: list[AttemptRecord] = []
    for run in _runs(task, job, request, errand):
        trace = _trace(run, request | {"retries": run.number - 1}, payload)
        if run.entry_made and not (run.ending or run.fenced):
            waits.append(run.entry_made)
    report = _report(run, trace, tuple(waits))
    return report._replace(einfo=trace.value) if _is_read(trace, errand) and not run.fenced else report


def _claim(task: Task, request: dict[str, Any], errand: Errand) -> Job | None:
    intake, delivery = ledger().intake, errand.delivery
    shown = describe.Call(request["args"], request["kwargs"], request["argsrepr"], request["kwargsrepr"])
    has_labels = bool(delivery.ticket.stamp.generation)  # The ledger has sent it.
    draft = delivery.job(task.app) if has_labels else delivery.job(task.app, task, shown)
    job = retry_until_available(intake.claim, delivery.ticket, draft, delivery.message)
    if errand.on_claim:
        errand.on_claim()
    if job and not job.labels.arguments:  # It was stored by a worker that did not know its task.
        job.labels = delivery.job(task.app, task, shown).labels
        retry_until_available(intake.relabel, job)
    return job


def _runs(task: Task, job: Job, request: dict[str, Any], errand: Errand) -> Iterator[JobRun]:
    """One run, and more for as long as the wait after each is over at once."""
    sent = errand.delivery.message.headers
    call = describe.Call(request["args"], request["kwargs"], sent.get("argsrepr"), sent.get("kwargsrepr"))
    killer = hard_kill.of_process(errand.backstop_folder, os.getpid()) if errand.backstop_folder else None
    leave_at = time.monotonic() + _STAY_FOR if errand.may_stay else 0
    for number in itertools.count():
        stay_until = leave_at if number < _STAY_RUNS else 0
        run = JobRun(task, job, call, errand.delivery, killer, stay_until=stay_until)
        yield run
        if run.fenced or not run.stays:
            return
        job.resumed = job.resumed or run.may_have_steps


def _trace(run: JobRun, request: dict[str, Any], payload: Any) -> Trace:
    task = run.task
    if run.job.outcome and run.job.progress.crashes >= run.policy.max_crashes + _CRASHES_IN_TELLING:
        # A hook or a signal receiver kills its process every time.
        run.request = Context(request)
        if run.ending is State.SUCCEEDED:
            run.die_of(WorkerLostError("the process died each time that Celery was told"), Reason.CRASHED)
        return Trace()
    telling.watch(task.backend)
    with run.active(), suppress(telling.LeaveTracer):
        return tracer.trace(task, request, payload)
    return Trace()


def _is_read(trace: Trace, errand: Errand) -> bool:
    """Whether something in the parent reads the `ExceptionInfo`, which is slow to pickle."""
    return trace.error is not None and (errand.wants_einfo or isinstance(trace.error, Reject))


def _report(run: JobRun, trace: Trace, waits: tuple[AttemptRecord, ...]) -> Report:
    if run.fenced or not run.ending:
        return Report(waits=waits)
    job = run.job
    has_steps = run.may_have_steps or bool(job.replays or job.outcome)
    finished = Finished.of(job, run.ending, run.policy.keep_succeeded, has_steps=has_steps)
    if run.ending is not State.SUCCEEDED:
        return Report(finished, waits, run.entry_made or _told_again(run, trace.error))
    return Report(finished, waits, result=None if trace.failed else trace.value, runtime=trace.runtime)


def _expired_unstarted(job: Job) -> str:
    expires_at = job.progress.expires_at
    return "expired" if job.progress.started_at is None and expires_at and expires_at <= clock.now() else ""


def _told_again(run: JobRun, error: BaseException | None) -> AttemptRecord | None:
    if error is None:
        return None
    return AttemptRecord(run.number, Cause.ERROR, "", run.now(), failure=run.describe(error))
