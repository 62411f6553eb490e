"""Matching the steps that a job has saved with code that may have changed since."""

from typing import NoReturn

from celery_resilient.core.decision import Cause, Failure, Reason
from celery_resilient.core.records import Checkpoint, StepStatus
from celery_resilient.core.text import label
from celery_resilient.run import Run
from celery_resilient.steps import sites


def key_of(run: Run, site: sites.Site, scope: str | None) -> str:
    """The key of a step that was given none. One that the job has saved stays, with its idempotency key."""
    keys = site.known_keys() if run.job.resumed else ()
    return next(
        (key for key in keys if label(f"{scope}/{key}" if scope else key) in run.checkpoints), site.key
    )


def checkpoint_for(run: Run, fresh: Checkpoint, caller: sites.Caller, scope: str | None) -> Checkpoint:
    """What is saved for the step, or `fresh`. It ends the job rather than risk repeating a finished step."""
    saved = run.checkpoints.get(fresh.key)
    if saved and saved.kind != fresh.kind:
        _give_up(run, f"step {fresh.key!r} was saved by step.{saved.kind}, and is now a step.{fresh.kind}")
    if saved and (saved.status is not StepStatus.OPEN or saved.kind == "delay"):
        return saved
    for lost in _lost(run):
        if not _may_have_become(lost, fresh, caller, scope) or lost.key in run.turn.steps:
            continue
        if lost.kind == "delay" and lost.position == len(run.turn.steps):
            # Only its duration was edited. It has no value to take, and the job has slept.
            run.turn.steps.remove(fresh.key)
            run.turn.steps.add(lost.key)
            return lost
        if lost.status is not StepStatus.OPEN:
            why = (
                f"finished step {lost.key!r} is no longer in the code, and {fresh.key!r} may be its new form"
            )
            _give_up(run, why)
    return saved or fresh


def _lost(run: Run) -> list[Checkpoint]:
    """The saved steps whose calls have gone. A call with a key is known by how that key is written."""
    if run.lost_steps is None:
        unseen = (
            saved for saved in run.checkpoints.values() if saved.site and saved.key not in run.turn.steps
        )
        run.lost_steps = [saved for saved in unseen if not sites.still_written(saved.site)]
    return run.lost_steps


def _may_have_become(lost: Checkpoint, fresh: Checkpoint, caller: sites.Caller, scope: str | None) -> bool:
    if (lost.kind == "delay") != (fresh.kind == "delay") or (scope and not lost.key.startswith(f"{scope}/")):
        return False
    site = caller.site()
    return not (site and sites.was_neighbour(site, lost.site))


def _give_up(run: Run, why: str) -> NoReturn:
    run.stop(run.halt(Failure(Cause.ERROR, why, fatal=Reason.CODE_CHANGED)))
