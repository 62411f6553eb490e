"""A workflow as a tree, for people to read. However large it is, only a bounded part is loaded."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from django.db.models import Count, OuterRef, Q, QuerySet, Subquery

from celery_resilient.core.decision import Cause
from celery_resilient.core.states import State
from celery_resilient.core.workflows import signal_gate
from django_celery_resilient.models import Attempt, Fanout, Job
from django_celery_resilient.models.fields import STATES

_CHILDREN_A_STEP, _STEPS_A_JOB, _MOST_ROWS = 10, 20, 200
_UNRELEASED = Q(waiting_for=Cause.PARENT)
_SHOWN_FIRST = (
    (State.DEAD, Q()),
    *((state, ~_UNRELEASED) for state in State if state not in (State.DEAD, State.SUCCEEDED)),
    (State.HELD, _UNRELEASED),
    (State.SUCCEEDED, Q()),
)


class StateCount(NamedTuple):
    state: str
    label: object
    jobs: int


class Children(NamedTuple):
    """How far the children of one step have got."""

    step: str
    total: int
    succeeded: int
    states: list[StateCount]
    shown: int


class Node(NamedTuple):
    """A row of the tree: a job, or the children of one of its steps."""

    depth: int
    job: Job | None = None
    children: Children | None = None
    waits_for: str = ""
    """The step at which the job waits for a signal or for its children, in words."""


def tree_of(job: Job) -> list[Node]:
    """The job's workflow from its first job down, always with the job itself. Empty if it has no family."""
    if not (job.parent_id or job.fanouts.exists()):
        return []
    last = Attempt.objects.filter(job_id=OuterRef("pk")).order_by("-pk").values("why")[:1]
    jobs = Job.objects.using(job._state.db).defer("message", "result").annotate(last_why=Subquery(last))
    path = list(jobs.filter(pk=job.pk))
    while path and path[-1].parent_id and (parent := jobs.filter(pk=path[-1].parent_id).first()):
        path.append(parent)
    return list(_Tree(jobs, path).below(path[-1], 0)) if path else []


def awaited_signal(job: Job) -> str:
    """The name of the signal that the job waits for, or nothing. Only a digest of it is sure to be stored."""
    if job.waiting_for != Cause.SIGNAL or not (attempt := job.attempts.last()):
        return ""
    shown = (attempt.step, attempt.why.rpartition("waits for signal ")[2][1:-1])
    return next((name for name in shown if signal_gate(name) == job.gate), "")


class _Tree:
    def __init__(self, jobs: QuerySet[Job], path: Sequence[Job]) -> None:
        self._jobs, self._rows = jobs, 0
        self._on_path = {each.fanout: each for each in path if each.fanout}

    def below(self, job: Job, depth: int) -> Iterator[Node]:
        self._rows += 1
        is_at_a_step = job.state == State.HELD and job.waiting_for in (Cause.SIGNAL, Cause.CHILDREN)
        yield Node(depth, job, waits_for=getattr(job, "last_why", "") if is_at_a_step else "")
        fanouts = job.fanouts.order_by("-created_at", "-pk")
        shown = {
            *fanouts[: _STEPS_A_JOB if self._rows < _MOST_ROWS else 0],
            *fanouts.filter(pk__in=self._on_path),
        }
        for fanout in sorted(shown, key=lambda each: (each.created_at, each.pk)):
            counts = dict(fanout.children.order_by().values_list("state").annotate(Count("state")))
            children = self._chosen(fanout, counts)
            states = [StateCount(state, STATES[state], counts[state]) for state in State if state in counts]
            total, succeeded = fanout.total or sum(counts.values()), counts.get(State.SUCCEEDED, 0)
            yield Node(depth + 1, children=Children(fanout.step, total, succeeded, states, len(children)))
            for child in children:
                yield from self.below(child, depth + 2)

    def _chosen(self, fanout: Fanout, counts: dict[str, int]) -> list[Job]:
        chosen = {self._on_path[fanout.pk]} if fanout.pk in self._on_path else set()
        for state, condition in _SHOWN_FIRST:
            room = min(_CHILDREN_A_STEP - len(chosen), _MOST_ROWS - self._rows)
            if state in counts and room > 0:
                some = self._jobs.filter(condition, fanout=fanout.pk, state=state)
                chosen.update(some.order_by("waiting_for", "child_number")[:room])
        return sorted(chosen, key=lambda child: child.child_number or 0)
