"""Whether a cancellation or a deadline stops a job at the step that it has reached."""

from collections.abc import Iterator
from contextlib import contextmanager

from celery_resilient.core.checkpoints import StepStatus
from celery_resilient.core.decision import Reason, cutoff_before
from celery_resilient.core.workflows import CHILD_STEPS
from celery_resilient.errors import Cancelled, StepFailed
from celery_resilient.steps.engine import Step

_ACTING = ("run", *CHILD_STEPS)


@contextmanager
def checked(step: Step, handling: BaseException | None) -> Iterator[None]:
    """Raise `Cancelled` in place of the block, if the job must stop here.

    `handling` is the exception that the body was handling when it called the step.
    """
    context, checkpoint = step.context, step.checkpoint
    if checkpoint.status is StepStatus.CANCELLED:
        step.raise_cancelled()
    step.compensates = _has(handling, Cancelled) or (
        checkpoint.kind in _ACTING and _has(handling, StepFailed)
    )
    # A step that has children stops only when they have ended.
    has_children = checkpoint.kind in CHILD_STEPS and step.key in context.checkpoints
    if checkpoint.status is StepStatus.OPEN and not has_children and (cancelled := pending(step)):
        step.cancel(cancelled)
    before = context.attempt.ignores_deadline
    context.attempt.ignores_deadline = before or step.compensates
    try:
        yield
    finally:
        context.attempt.ignores_deadline = before


def pending(step: Step) -> Cancelled | None:
    """The cancellation that applies to an unfinished step, if there is one."""
    context = step.context
    # Only by running again can a step that a crash cut short tell the body whether it had its effect.
    is_requested = context.is_cancel_requested(finish_interrupted=step.checkpoint.kind == "run")
    if step.compensates:
        return None
    if earlier := context.attempt.cancelled:
        return earlier
    if is_requested:
        return Cancelled(step.given_key)
    cutoff = cutoff_before(context.now(), context.job.progress, context.policy)
    if cutoff and cutoff.reason is Reason.DEADLINE:
        return Cancelled(step.given_key, Reason.DEADLINE.value, cutoff.why)
    return None


def _has(error: BaseException | None, kind: type[BaseException]) -> bool:
    """Whether the error is of that kind, holds one that is, or was raised while one was handled."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, kind) or (isinstance(error, BaseExceptionGroup) and error.subgroup(kind)):
            return True
        seen.add(id(error))
        error = error.__context__
    return False
