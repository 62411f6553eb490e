"""The state of the whole fleet, by policy."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple, TypeVar

from django.db.models import Case, Count, F, QuerySet, Sum, When

from celery_resilient.core import clock, states
from celery_resilient.core.states import State
from django_celery_resilient import times
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import (
    Attempt,
    Circuit,
    DeadLetter,
    Job,
    MinuteStats,
    Pause,
    ReplayBatch,
    RetryPolicy,
    Worker,
)
from django_celery_resilient.models.fleet import ALIVE
from django_celery_resilient.models.job import WAIT_INDEX_PREFIX
from django_celery_resilient.queries import flow
from django_celery_resilient.queries.amounts import Amount
from django_celery_resilient.queries.attempts import breaker_errors
from django_celery_resilient.queries.filters import NO_POLICY, JobFilters, LetterFilters
from django_celery_resilient.queries.selection import Selection, sizes

Gate = TypeVar("Gate", Pause, Circuit)

STATE_GROUPS = {
    State.RUNNING: (*states.EXECUTING, State.FINISHING),
    State.QUEUED: (State.QUEUED,),
    State.WAITING: (State.WAITING, State.UNNOTIFIED),
    State.HELD: (State.HELD,),
}
"""The overview and the gauges count the unfinished states under these four."""
GROUP_OF = {state.value: group.value for group, members in STATE_GROUPS.items() for state in members}


@dataclass
class Figures:
    """One policy's jobs. Tracked tasks, which have no policy, are under the name ""."""

    running: Amount = field(default_factory=Amount)
    queued: Amount = field(default_factory=Amount)
    waiting: Amount = field(default_factory=Amount)
    held: Amount = field(default_factory=Amount)
    dead: Amount = field(default_factory=Amount)
    waiting_for: dict[str, Amount] = field(default_factory=dict)
    breakers: dict[str, int] = field(default_factory=dict)
    """How many are in each state but closed."""


class Bucket(NamedTuple):
    start: datetime
    counts: dict[str, int]


def by_policy() -> dict[str, Figures]:
    """Very large numbers are estimates on PostgreSQL, and say so."""
    figures: dict[str, Figures] = defaultdict(Figures)
    for name in RetryPolicy.objects.using(write_alias()).values_list("name", flat=True):
        figures[name] = Figures()
    jobs = Selection(JobFilters({"state": states.UNFINISHED}))
    for (policy, state), amount in jobs.amounts("policy", "state").items():
        group = GROUP_OF[state]
        setattr(figures[policy], group, getattr(figures[policy], group) + amount)
    waiting = Selection(JobFilters({"state": State.WAITING}), WAIT_INDEX_PREFIX)
    for (policy, cause), amount in waiting.amounts("policy", "waiting_for").items():
        if cause:
            figures[policy].waiting_for[cause] = amount
    letters = Selection(LetterFilters({"status": DeadLetter.Status.OPEN}))
    for (policy,), amount in letters.amounts("policy").items():
        figures[policy].dead = amount
    for policy, state, count in tripped().order_by().values_list("policy", "state").annotate(Count("pk")):
        figures[policy].breakers[state] = count
    return dict(sorted(figures.items()))


def overdue(by: float = 0) -> QuerySet[Job]:
    """The jobs that a worker could have claimed more than `by` seconds ago, the most overdue first."""
    due = Job.objects.using(write_alias()).filter(state__in=states.CLAIMABLE, due_at__lt=times.now(-by))
    return due.exclude(lane__in=flow.blocked_lanes()).defer("message").order_by("due_at")


def live_workers() -> QuerySet[Worker]:
    return Worker.objects.using(write_alias()).filter(ALIVE).order_by("hostname")


def pauses() -> QuerySet[Pause]:
    """Those in force, the oldest first."""
    return Pause.objects.using(write_alias()).exclude(until__lte=times.now()).order_by("created_at", "pk")


def circuits() -> QuerySet[Circuit]:
    """Open breakers first, and then by how long they have been so."""
    worst_first = Case(
        When(state=Circuit.State.OPEN, then=0), When(state=Circuit.State.RECOVERING, then=1), default=2
    )
    return Circuit.objects.using(write_alias()).order_by(worst_first, "changed_at", "pk")


def tripped() -> QuerySet[Circuit]:
    """The breakers that are open or recovering."""
    return circuits().exclude(state=Circuit.State.CLOSED)


def with_held(gates: Iterable[Gate]) -> list[tuple[Gate, Amount]]:
    """Each pause or breaker with the number of jobs that it holds."""
    wanted = {(each.gate,): each for each in gates}
    held = Job.objects.using(write_alias()).filter(gate__isnull=False)
    found = sizes(held, ("gate",), list(wanted), "updated_at")
    return [(each, found.get(prefix, Amount())) for prefix, each in wanted.items()]


def with_errors(breakers: Iterable[Circuit]) -> list[tuple[Circuit, Amount, Attempt | None]]:
    """Each breaker with the number of jobs that it holds and, if it is open, the error that opened it."""
    held = with_held(breakers)
    errors = breaker_errors(circuit for circuit, _amount in held)
    return [(circuit, amount, errors.get(circuit.pk)) for circuit, amount in held]


def active_batches() -> QuerySet[ReplayBatch]:
    return ReplayBatch.objects.using(write_alias()).filter(due_at__isnull=False)


def names() -> tuple[list[str], list[str]]:
    """The policies and the tasks that the ledger's jobs use or that a worker has declared."""
    seen = Selection(JobFilters({})).known()
    declared = dict(RetryPolicy.objects.using(write_alias()).values_list("name", "tasks"))
    policies = {*declared, *seen["policy"]} - {NO_POLICY}
    tasks = set(seen["task_name"]).union(*declared.values())
    return sorted(policies), sorted(tasks)


def dropped_duplicates(minutes: int, policy: str | None = None) -> int:
    """How many calls of unique tasks were dropped or merged in the last minutes."""
    recent = MinuteStats.objects.using(write_alias()).filter(minute__gt=clock.now() // 60 - minutes)
    recent = recent if policy is None else recent.filter(policy=policy)
    return int(recent.aggregate(total=Sum("dropped"))["total"] or 0)


def history(minutes: int, buckets: int, policy: str | None = None) -> list[Bucket]:
    """The outcomes of the latest minutes, in buckets of equal length. The last is still filling."""
    width = minutes // buckets
    first = (int(clock.now() // 60) // width - buckets + 1) * width
    tallies = MinuteStats.objects.using(write_alias()).filter(minute__gte=first)
    if policy is not None:
        tallies = tallies.filter(policy=policy)
    first_minute = F("minute") - F("minute") % width
    sums = tallies.values_list(first_minute).annotate(*(Sum(name) for name in MinuteStats.COUNTS))
    found = {
        int(start): dict(zip(MinuteStats.COUNTS, map(int, counts), strict=True)) for start, *counts in sums
    }
    return [
        Bucket(times.moment(start * 60), found.get(start) or dict.fromkeys(MinuteStats.COUNTS, 0))
        for start in range(first, first + width * buckets, width)
    ]
