"""All that happened to a job, in order."""

from datetime import datetime
from operator import attrgetter
from typing import Any, NamedTuple

from django.utils.translation import gettext as _

from celery_resilient.core.decision import Cause
from celery_resilient.core.states import PENDING, State
from django_celery_resilient.models import Action, Attempt, Job, Step
from django_celery_resilient.queries.attempts import FAILURE_CAUSES, REPEATS_STEP_FAILURE

MOST = 100
"""How many events of each kind are shown. They are the latest."""

# No other row records these: a run that is under way or that ended well leaves no attempt.
_STATES_WITHOUT_ATTEMPT = {*State} - {*PENDING, State.UNNOTIFIED, State.DISCARDED}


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
    attempts = job.attempts.annotate(is_repeat=REPEATS_STEP_FAILURE).order_by("-id")
    steps = job.steps.filter(status=Step.Status.DONE).defer("value").order_by("-position")
    actions = job.actions.order_by("-id")
    kinds = [
        [_of_step(step) for step in steps[: MOST + 1]],
        [_of_attempt(attempt, is_repeat=attempt.is_repeat) for attempt in attempts[: MOST + 1]],
        [_of_action(action) for action in actions[: MOST + 1]],
    ]
    events = [event for kind in kinds for event in reversed(kind[:MOST])]
    if job.state in _STATES_WITHOUT_ATTEMPT:
        events.append(Event(job.updated_at, job.state, job.get_state_display()))
    events = [Event(job.created_at, "queued", _("Entered the ledger")), *sorted(events, key=attrgetter("at"))]
    return Timeline(events, any(len(kind) > MOST for kind in kinds))


def _of_attempt(attempt: Attempt, *, is_repeat: bool) -> Event:
    if is_repeat:
        return Event(attempt.ended_at, "dead", _("The task did not recover from step “%s”") % attempt.step)
    title: Any = attempt.get_cause_display()
    if attempt.cause not in FAILURE_CAUSES:
        return Event(attempt.ended_at, attempt.cause, title, attempt)
    title = _("Attempt %(number)d: %(outcome)s") % {"number": attempt.number, "outcome": title}
    # A call that never answered keeps its own colour, even when it was the last.
    style = "dead" if attempt.until is None and attempt.cause != Cause.TIMEOUT else attempt.cause
    seconds = _length(attempt.started_at, attempt.ended_at)
    return Event(attempt.ended_at, style, title, attempt, seconds=seconds)


def _of_step(step: Step) -> Event:
    title = _("Step “%s” finished") % step.key
    return Event(step.updated_at, "done", title, seconds=_length(step.started_at, step.updated_at))


def _of_action(action: Action) -> Event:
    return Event(action.created_at, "person", action.get_verb_display(), action=action)


def _length(start: datetime, end: datetime) -> float:
    return max((end - start).total_seconds(), 0)
