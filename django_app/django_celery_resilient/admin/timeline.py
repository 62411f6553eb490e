"""All that happened to a job, in order."""

from datetime import datetime
from itertools import zip_longest
from operator import attrgetter
from typing import Any, NamedTuple

from django.utils.translation import gettext as _

from celery_resilient.core.decision import Cause
from celery_resilient.core.records import State
from django_celery_resilient.models import Action, Attempt, Job, Step

MOST = 100
"""How many events of each kind are shown. They are the latest."""

_FAILURE_CAUSES = (Cause.ERROR, Cause.TIMEOUT, Cause.CRASH, Cause.RETRY)
# No other row records these: a run that is under way or that ended well leaves no attempt.
_STATES_WITHOUT_ATTEMPT = (State.RUNNING, State.SUCCEEDED, State.FAILED, State.DEAD, State.CANCELLED)


class Event(NamedTuple):
    at: datetime
    style: str
    title: Any
    attempt: Attempt | None = None
    action: Action | None = None
    seconds: float | None = None


class Timeline(NamedTuple):
    events: list[Event]
    shortened: bool


def timeline(job: Job) -> Timeline:
    attempts = list(job.attempts.order_by("-id")[: MOST + 1])
    steps = job.steps.filter(status=Step.Status.DONE).defer("value").order_by("-position")
    actions = job.actions.order_by("-id")
    kinds = [
        [_of_step(step) for step in steps[: MOST + 1]],
        [_of_attempt(attempt, before) for attempt, before in zip_longest(attempts, attempts[1:])],
        [_of_action(action) for action in actions[: MOST + 1]],
    ]
    events = [event for kind in kinds for event in reversed(kind[:MOST])]
    if job.state in _STATES_WITHOUT_ATTEMPT:
        events.append(Event(job.updated_at, job.state, job.get_state_display()))
    events = [Event(job.created_at, "queued", _("Entered the ledger")), *sorted(events, key=attrgetter("at"))]
    return Timeline(events, any(len(kind) > MOST for kind in kinds))


def _of_attempt(attempt: Attempt, before: Attempt | None) -> Event:
    if before and _repeats_step_failure(attempt, before):
        return Event(attempt.ended_at, "dead", _("The task did not recover from step “%s”") % attempt.step)
    title: Any = attempt.get_cause_display()
    if attempt.cause not in _FAILURE_CAUSES:
        return Event(attempt.ended_at, attempt.cause, title, attempt)
    title = _("Attempt %(number)d: %(outcome)s") % {"number": attempt.number, "outcome": title}
    # A call that never answered keeps its own colour, even when it was the last.
    style = "dead" if attempt.until is None and attempt.cause != Cause.TIMEOUT else attempt.cause
    seconds = _length(attempt.started_at, attempt.ended_at)
    return Event(attempt.ended_at, style, title, attempt, seconds=seconds)


def _repeats_step_failure(attempt: Attempt, before: Attempt) -> bool:
    """A step's last failure is recorded once for the step and once more for the job that it ends."""
    same_step = bool(attempt.step) and attempt.step == before.step
    both_final = attempt.until is None and before.until is None
    return same_step and both_final and attempt.why.endswith(f": {before.why}")


def _of_step(step: Step) -> Event:
    title = _("Step “%s” finished") % step.key
    return Event(step.updated_at, "done", title, seconds=_length(step.started_at, step.updated_at))


def _of_action(action: Action) -> Event:
    return Event(action.created_at, "person", action.get_verb_display(), action=action)


def _length(start: datetime, end: datetime) -> float:
    return max((end - start).total_seconds(), 0)
