"""What the pool runs for a claimed job: the executor, with Celery's tracer around each attempt."""

import os
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from celery import Task
from celery.app.task import Context
from celery.exceptions import Reject, WorkerLostError

from celery_resilient.celery import notifying, tracer
from celery_resilient.celery.tracer import Trace
from celery_resilient.core.decision import Cause, Reason
from celery_resilient.core.message import Message
from celery_resilient.core.records import AttemptRecord, Finished, Job
from celery_resilient.core.states import State
from celery_resilient.execution import executor, hard_kill
from celery_resilient.execution.claimed import ClaimedContext
from celery_resilient.ledger import ledger
from celery_resilient.masking import MASK

_CRASHES_IN_NOTIFYING = 3

Payload = tuple[Any, Any, Any]
"""The body with its content type and encoding, as Celery's tracer takes them."""


class ExecuteOptions(NamedTuple):
    """What the parent process knows that the child needs."""

    revision: int | None = None
    may_retry_in_place: bool = False
    """Several attempts may run back to back, because Celery counts no time or rate limit around them."""
    kill_reports: str | None = None
    """The folder in which a child leaves its stack before a hard kill."""
    wants_einfo: bool = False


class Report(NamedTuple):
    """What came of a claimed job. It is empty for one that was cancelled or taken over."""

    finished: Finished | None = None
    waits: tuple[AttemptRecord, ...] = ()
    """One for each attempt that ended in a wait."""
    failure: AttemptRecord | None = None
    result: str | None = None
    runtime: float | None = None
    einfo: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle `finished` as plain values, which takes a third of the time."""
        finished = self.finished and (*self.finished[:2], self.finished.state.value, *self.finished[3:])
        return _unpickled_report, (finished, *self[1:])


def _unpickled_report(finished: tuple[Any, ...] | None, *rest: Any) -> Report:
    return Report(
        Finished(finished[0], finished[1], State(finished[2]), *finished[3:]) if finished else None, *rest
    )


def run_job(
    task: Task, job: Job, message: Message, request: dict[str, Any], payload: Payload, options: ExecuteOptions
) -> Report:
    """Run a claimed job in a slot of the pool, and report to the parent what is left to write."""
    if ledger().controls.refresh(options.revision) and options.kill_reports:
        ledger().storage.close_idle()  # Most jobs need no connection in a prefork child.
    killer = hard_kill.of_process(options.kill_reports, os.getpid()) if options.kill_reports else None
    context = ClaimedContext(task, job, message, killer, may_retry_in_place=options.may_retry_in_place)
    context.update_labels()
    context.pass_uniqueness()
    context.record_start()
    if context.fenced:
        context.refund_unused_permit()
        return Report()
    trace = executor.execute(context, partial(_trace, context, request, payload))
    context.refund_unused_permit()
    report = _report(context, trace)
    # An `ExceptionInfo` is slow to pickle, so it goes back only if something in the parent reads it.
    is_read = trace.error is not None and (options.wants_einfo or isinstance(trace.error, Reject))
    return report._replace(einfo=trace.value) if is_read and not context.fenced else report


def _trace(context: ClaimedContext, request: dict[str, Any], payload: Payload) -> Trace:
    """Run one attempt through Celery's tracer, unless notifying Celery keeps killing the process."""
    job, context.request = context.job, None
    if job.outcome and job.progress.crashes >= context.policy.max_crashes + _CRASHES_IN_NOTIFYING:
        # A hook or a signal receiver kills its process every time.
        context.request, context.attempt.ending = Context(request), job.outcome.state
        if job.outcome.state is State.SUCCEEDED:
            context.dead_letter(
                WorkerLostError("the process died each time that Celery was notified"), Reason.CRASHED
            )
        return Trace()
    notifying.watch(context.task.backend)
    with suppress(notifying.LeaveTracer):
        return tracer.trace(context.task, request | {"retries": context.number - 1}, payload)
    return Trace()


def _report(context: ClaimedContext, trace: Trace) -> Report:
    finished, waits, stop = context.finished, tuple(context.waited), context.attempt.stopped
    if finished is None:
        return Report(waits=waits)
    if finished.state is State.SUCCEEDED:
        result = None if trace.failed else trace.value
        if result not in (None, "None") and context.result_may_hold_step_secret:
            result = MASK
        return Report(finished, waits, result=result, runtime=trace.runtime)
    if stop or trace.error is None:
        return Report(finished, waits, stop and stop.record)
    # The failure was recorded by an earlier holder, and has only been repeated.
    repeated = AttemptRecord(
        context.number, Cause.ERROR, "", context.now(), error=context.error_info(trace.error)
    )
    return Report(finished, waits, repeated)
