"""The executor: the stages of a job on a worker, in `now()`, in eager mode and in the test kit."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from billiard.einfo import RemoteTraceback
from celery import Task
from celery.exceptions import Ignore, Reject, Retry, TimeLimitExceeded, WorkerLostError

from celery_resilient.classify import Verdict
from celery_resilient.core.decision import Cause, Failure, GiveUp, Reason, cutoff_before
from celery_resilient.core.message import moment_of
from celery_resilient.errors import Cancelled, GaveUp, StepFailed
from celery_resilient.execution import cancellation, outcomes, tracebacks
from celery_resilient.execution.context import (
    AttemptResult,
    AttemptState,
    Body,
    JobContext,
    Stop,
    Success,
    Suspend,
)
from celery_resilient.execution.coroutines import resolved

T = TypeVar("T")

_REQUEUE_AFTER = 1.0


def execute(context: JobContext, call_task: Callable[[], T]) -> T:
    """Run a job's attempts until it ends, or has to wait somewhere else. Return what the last call gave.

    `call_task` calls the task through Celery's tracer, so that hooks and signals see each attempt. The tracer
    reaches `run_attempt` by way of the task's `__call__` (see `celery.guards`).
    """
    while True:
        with context.active():
            returned = call_task()
        if context.fenced or not context.wait_in_place():
            return returned
        context.attempt = AttemptState(context.now())


def run_attempt(context: JobContext, body: Body) -> Any:
    """Take one attempt through its stages, and return or raise what Celery expects of a task."""
    with context.around_attempt():
        if context.job.outcome:
            return outcomes.repeat(context.task, context.job.outcome)
        result = (
            cancellation.check_before_body(context)
            or _decide_on_interruption(context)
            or _check_deadline(context)
            or _run_body(context, body)
        )
        result = cancellation.check_after_body(context, result)
        result = _record(context, result)
        return _report_to_celery(context, result)


def call_once(body: Body) -> Any:
    """Run the body of a task that is called as a function. No decision follows it."""
    try:
        return body()
    except Suspend as suspend:
        raise GaveUp(f"{suspend}, but a task that is called as a function runs only once") from None


def retry_failure(task: Task, retry: Retry, now: float) -> Failure:
    """The failure that stands for Celery's own `retry()`."""
    when = retry.when or 0
    after = when if isinstance(when, int | float) else (moment_of(task.app, when) or now) - now
    return Failure(Cause.RETRY, "the task asked for a retry", after=max(after, 0))


def _decide_on_interruption(context: JobContext) -> Stop | None:
    """Decide on the crash, hard timeout or shutdown that cut the last attempt short.

    A step decides its own.
    """
    noted = context.job.interruption
    if noted is None or noted.step:
        return None
    context.job.interruption = None
    timed_out = noted.cause is Cause.TIMEOUT
    error = TimeLimitExceeded(noted.why) if timed_out else WorkerLostError(noted.why)
    error.__cause__ = tracebacks.Stack(noted.stack) if noted.stack else None
    # A task that asked for no second run after a crash gets none after a cold shutdown either.
    runs_once = not context.task.follows_policy and context.policy.max_crashes == 1
    fatal = Reason.CRASHED if runs_once and noted.cause is Cause.SHUTDOWN else None
    verdict = Verdict.TIMEOUT if timed_out else None
    return context.stop_for(Failure(noted.cause, noted.why, verdict, fatal=fatal), error)


def _check_deadline(context: JobContext) -> Stop | None:
    """End a job whose deadline or expiry has passed while it waited. A step tells the body of a deadline."""
    cutoff = cutoff_before(context.now(), context.job.progress, context.policy)
    if cutoff and cutoff.reason is Reason.DEADLINE and cancellation.has_begun_steps(context):
        context.attempt.ignores_deadline = True
        return None
    cause = Cause.TIMEOUT if context.job.interruption else Cause.ERROR
    return context.stop_for(Failure(cause, cutoff.why, fatal=cutoff.reason)) if cutoff else None


def _run_body(context: JobContext, body: Body) -> AttemptResult:
    """Pass the gates, call the body within its time limit, and decide on whatever it raises or asks for."""
    attempt, job, policy = context.attempt, context.job, context.policy
    context.request.retries = context.number - 1
    try:
        if not attempt.ignores_deadline:
            context.pass_gate(policy)
        if job.progress.started_at is None:
            job.progress = job.progress.started(attempt.started_at)
        value = context.within_limit(policy, lambda: context.call_body(lambda: resolved(body())))
        attempt.require_steps_awaited()
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:
        return _decide_on_error(context, error)
    if stop := _stop_asked_for(context):
        return stop
    context.succeeded_under(policy)
    return Success(value)


def _record(context: JobContext, result: AttemptResult) -> AttemptResult:
    """Commit the outcome or the wait, before Celery hears of it."""
    if not context.fenced:
        result = context.record(result)
    context.attempt.stopped = result if isinstance(result, Stop) else None
    return result


def _report_to_celery(context: JobContext, result: AttemptResult) -> Any:
    """Return the value, or raise what makes Celery's tracer store a failure, a retry or nothing."""
    if context.fenced:
        raise Ignore("the job was cancelled or taken over")
    if isinstance(result, Success):
        if result.raised:
            raise result.raised
        return result.value
    if isinstance(result.decision, GiveUp) or isinstance(result.error, Reject):
        raise result.final_error
    # The text stands in for the error's frames, which Celery would otherwise copy and format again.
    why, text = result.record.why, RemoteTraceback(result.record.error.traceback)
    raise Retry(why, exc=result.error or Retry(why)) from text


def _stop_asked_for(context: JobContext) -> Stop | None:
    """The stop that a step, a gate or a call of `retry()` has asked for in this attempt, if any."""
    attempt = context.attempt
    if attempt.stopped or not attempt.asked:
        return attempt.stopped
    context.refresh_controls()
    return context.stop_for(*attempt.asked)


def _decide_on_error(context: JobContext, error: BaseException) -> AttemptResult:
    """Turn what the body raised into the attempt's result."""
    attempt, request = context.attempt, context.request
    if isinstance(error, Cancelled) and not attempt.stopped:
        attempt.cancelled = attempt.cancelled or error
        # The body has done all that it wanted to. `cancellation.check_after_body` ends the job.
        return Success()
    if not (attempt.stopped or (attempt.asked and isinstance(error, Retry))):
        # A base class that publishes its own retry has handed the work on, as `replace()` does.
        handed_on = isinstance(error, Retry) and (request.is_eager or request.id in attempt.sent_task_ids)
        if isinstance(error, Exception) and (handed_on or isinstance(error, Ignore)):
            return Success(raised=error)
        if not isinstance(error, Exception | asyncio.CancelledError):
            raise error
    tracebacks.trim(error)
    was_asked = attempt.stopped or (attempt.asked and attempt.asked[0].cause is Cause.RETRY)
    return (was_asked and _stop_asked_for(context)) or context.stop_for(_failure_of(context, error), error)


def _failure_of(context: JobContext, error: BaseException) -> Failure:
    """The failure that an error stands for: one of Celery's signals, a failed step, or its classification."""
    if error is context.attempt.refusal:
        return Failure(Cause.RETRY, "the task's own retries have run out", fatal=Reason.EXHAUSTED)
    if isinstance(error, Retry):
        return retry_failure(context.task, error, context.now())
    if isinstance(error, Reject):
        fatal = None if error.requeue else Reason.PERMANENT
        return Failure(Cause.REQUEUE, "the task rejected its message", after=_REQUEUE_AFTER, fatal=fatal)
    if isinstance(error, StepFailed):
        cause = Cause.TIMEOUT if error.reason == Reason.TIMEOUT and error.error_type else Cause.ERROR
        return Failure(
            cause, f"step {context.stored_key(error.key)!r} failed: {error.why}", fatal=Reason(error.reason)
        )
    context.refresh_controls()
    return context.classify(error, context.policy)
