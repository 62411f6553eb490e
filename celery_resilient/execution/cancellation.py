"""The executor's stages for a job that was cancelled, or whose deadline has reached its body."""

import inspect

from celery import Task

from celery_resilient.core.checkpoints import StepStatus
from celery_resilient.core.decision import Cause, Wait
from celery_resilient.core.workflows import CHILD_STEPS
from celery_resilient.errors import TimedOut
from celery_resilient.execution.context import AttemptResult, JobContext, Stop, Success, Suspend


def check_before_body(context: JobContext) -> Stop | None:
    """End a cancelled job that has nothing to undo.

    A child, or a job in its first step, goes on if a crash has left open whether it had its effect.
    """
    job = context.job
    if not job.cancel_requested:
        return None
    if job.was_interrupted and (job.parent_id or _names_step(context.task)):
        return None
    return None if has_begun_steps(context) else context.end_cancelled()


def check_after_body(context: JobContext, result: AttemptResult) -> AttemptResult:
    """Replace the result of an attempt that a cancellation or a deadline has overtaken."""
    attempt = context.attempt
    if context.fenced:
        return result
    if isinstance(result, Success):
        return (attempt.past_deadline or context.end_cancelled()) if attempt.cancelled else result
    decision, record = result.decision, result.record
    if isinstance(decision, Wait):
        # A body that keeps putting itself off would never reach another step.
        is_put_off = record.cause in (Cause.SNOOZE, Cause.RETRY) and not (record.step or attempt.cancelled)
        if is_put_off and context.job.cancel_requested and context.checkpoints.keys() <= attempt.steps:
            return context.end_cancelled()
    elif _was_cut_between_steps(context, result):
        wait = Wait(context.now(), decision.why, decision.progress)
        return result._replace(decision=wait, record=record._replace(until=wait.until))
    return result


def has_begun_steps(context: JobContext) -> bool:
    """Whether the job has an outcome of a step, or children, and so may have something to undo."""
    try:
        saved = context.checkpoints.values()
    except Suspend:
        return True  # They cannot be read here, and the body's first step will find that too.
    return any(each.status is not StepStatus.OPEN or each.kind in CHILD_STEPS for each in saved)


def _was_cut_between_steps(context: JobContext, stop: Stop) -> bool:
    """Whether the deadline interrupted code outside steps, so that the body has yet to get `Cancelled`."""
    deadline = context.deadline
    is_overdue = deadline is not None and context.now() >= deadline and not context.attempt.cancelled
    return is_overdue and isinstance(stop.error, TimedOut) and has_begun_steps(context)


def _names_step(task: Task) -> bool:
    """Whether the task's own function uses `step`. Before a job's first checkpoint nothing else can tell."""
    code = getattr(inspect.unwrap(task.run), "__code__", None)
    return code is not None and "step" in code.co_names
