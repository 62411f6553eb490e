"""Matching the steps that a job has saved with code that may have changed since."""

from typing import NoReturn

from celery_resilient.core.checkpoints import Checkpoint, StepStatus
from celery_resilient.core.decision import Cause, Failure, Reason
from celery_resilient.core.text import label
from celery_resilient.execution.context import JobContext
from celery_resilient.steps import sites


def key_of(context: JobContext, site: sites.Site, scope: str | None) -> str:
    """The key of a step that was given none. One that the job has saved stays, with its idempotency key."""
    keys = site.known_keys() if context.job.resumed else ()
    return next(
        (key for key in keys if label(f"{scope}/{key}" if scope else key) in context.checkpoints), site.key
    )


def checkpoint_for(
    context: JobContext, fresh: Checkpoint, caller: sites.Caller, scope: str | None
) -> Checkpoint:
    """What is saved for the step, or `fresh`. It ends the job rather than risk repeating a finished step."""
    saved = context.checkpoints.get(fresh.key)
    if saved and saved.kind != fresh.kind:
        _give_up(
            context, f"step {fresh.key!r} was saved by step.{saved.kind}, and is now a step.{fresh.kind}"
        )
    if saved and (saved.status is not StepStatus.OPEN or saved.kind == "delay"):
        return saved
    for lost in _lost(context):
        if not _may_have_become(lost, fresh, caller, scope) or lost.key in context.attempt.steps:
            continue
        if lost.kind == "delay" and lost.position == len(context.attempt.steps):
            # Only its duration was edited. It has no value to take, and the job has slept.
            context.attempt.steps.remove(fresh.key)
            context.attempt.steps.add(lost.key)
            return lost
        if lost.status is not StepStatus.OPEN:
            why = (
                f"finished step {lost.key!r} is no longer in the code, and {fresh.key!r} may be its new form"
            )
            _give_up(context, why)
    return saved or fresh


def _lost(context: JobContext) -> list[Checkpoint]:
    """The saved steps whose calls have gone. A call with a key is known by how that key is written."""
    if context.lost_steps is None:
        unseen = (
            saved
            for saved in context.checkpoints.values()
            if saved.site and saved.key not in context.attempt.steps
        )
        context.lost_steps = [saved for saved in unseen if not sites.still_written(saved.site)]
    return context.lost_steps


def _may_have_become(lost: Checkpoint, fresh: Checkpoint, caller: sites.Caller, scope: str | None) -> bool:
    if (lost.kind == "delay") != (fresh.kind == "delay") or (scope and not lost.key.startswith(f"{scope}/")):
        return False
    site = caller.site()
    return not (site and sites.was_neighbour(site, lost.site))


def _give_up(context: JobContext, why: str) -> NoReturn:
    context.stop(context.stop_for(Failure(Cause.ERROR, why, fatal=Reason.CODE_CHANGED)))
