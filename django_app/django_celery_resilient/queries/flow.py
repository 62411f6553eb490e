"""Flow control as an operator sees it: why a job waits, each limit's use, backlogs and blocked lines."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from uuid import UUID

from django.db.models import Exists, OuterRef, QuerySet
from django.utils.translation import gettext as _

from celery_resilient import policy as policies
from celery_resilient.core import grouping, rates
from celery_resilient.core.grouping import NO_TENANT
from celery_resilient.core.states import EXECUTING, State
from celery_resilient.policy import Policy
from django_celery_resilient import times
from django_celery_resilient.ledger import connection, controls, lines
from django_celery_resilient.ledger.limits import Limiter
from django_celery_resilient.ledger.session import Session
from django_celery_resilient.models import Job, RetryPolicy
from django_celery_resilient.queries.amounts import Amount

_SAMPLE = 20_000
_FOR_SHOW = (
    "state",
    "lane",
    "queue",
    "due_at",
    "policy",
    "grouping",
    "tenant",
    "tenant_key",
    "line",
    "position",
)


class Blocker(NamedTuple):
    why: str
    job_ahead: UUID | None = None


class Use(NamedTuple):
    """One limit of a policy. For a tenant's limit, `used` is that of the busiest tenant."""

    policy: str
    name: str
    limit: str
    used: int
    most: int


class TenantBacklog(NamedTuple):
    policy: str
    tenant: str
    jobs: Amount
    running: int
    oldest: UUID


def blocker(job: Job) -> Blocker | None:
    """The limit or the job ahead that keeps a due job from starting."""
    is_due = job.state == State.QUEUED or (
        job.state == State.WAITING and job.due_at and job.due_at <= times.now()
    )
    if not (is_due and job.policy):
        return None
    policy = in_effect().get(job.policy) or policies.resolve(job.policy)
    with joined_session() as db:
        return _job_ahead(db, job, policy) or _limit_reached(db, job, policy)


def blocked_lanes() -> list[str]:
    """The lanes whose oldest job waits for a limit or for its turn, and so not for a worker."""
    limited = {name for name, policy in in_effect().items() if policy.has_limits or policy.release_per_second}
    if not (limited or _in_lines().exists()):
        return []
    return [job.lane for job in oldest_of_each_lane() if (job.policy in limited or job.line) and blocker(job)]


def uses(backlogs: list[TenantBacklog]) -> list[Use]:
    """Tenants' rates are read only for those that have running jobs or one of the `backlogs`."""
    found: list[Use] = []
    with joined_session() as db:
        for name, policy in sorted(in_effect().items()):
            if policy.has_limits:
                limiter = Limiter(db, policy)
                tenants = {grouping.tenant_key(each.tenant) for each in backlogs if each.policy == name}
                found += _uses(policy, limiter, {*tenants, *filter(None, limiter.running)} - {NO_TENANT})
    return found


def largest_backlogs(most: int) -> list[TenantBacklog]:
    """The tenants with the most due jobs. A very long lane is judged by its oldest jobs."""
    if not _jobs().filter(state__in=(State.QUEUED, State.WAITING), tenant_key__isnull=False).exists():
        return []
    sizes: dict[tuple[str, str], Amount] = {}
    oldest: dict[tuple[str, str], UUID] = {}
    for first in oldest_of_each_lane():
        if first.tenant is None:
            continue
        due = due_jobs(first.state).filter(lane=first.lane).order_by("due_at")
        sample = list(due.values_list("tenant", "pk")[:_SAMPLE])
        scale = 1 if len(sample) < _SAMPLE else due.count() / _SAMPLE
        for tenant, pk in sample:
            oldest.setdefault((first.policy, str(tenant)), pk)
        for tenant, count in Counter(str(tenant) for tenant, _pk in sample).items():
            key = (first.policy, tenant)
            sizes[key] = sizes.get(key, Amount()) + Amount(round(count * scale), scale == 1)
    running = Counter(_jobs().filter(state__in=EXECUTING).values_list("policy", "tenant"))
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:most]
    return [TenantBacklog(*key, sizes[key], running[key], oldest[key]) for key in largest]


def blocking_jobs() -> QuerySet[Job]:
    """The dead jobs behind which others wait in line."""
    behind = _in_lines().filter(line=OuterRef("line")).exclude(state=State.DEAD)
    return _in_lines().filter(Exists(behind), state=State.DEAD).exclude(policy__in=continuing_policies())


def continuing_policies(using: str | None = None) -> list[str]:
    """Those whose lines go on past a dead letter."""
    return [name for name, policy in in_effect(using).items() if policy.after_dead_letter == "continue"]


def in_effect(using: str | None = None) -> dict[str, Policy]:
    rows = RetryPolicy.objects.using(using or connection.write_alias())
    return {**policies.declared(), **{row.name: controls.applied(row, row.code_policy()) for row in rows}}


@contextmanager
def joined_session() -> Iterator[Session]:
    with connection.joined(), connection.session() as db:
        yield db


def _jobs() -> QuerySet[Job]:
    return Job.objects.using(connection.write_alias())


def due_jobs(state: str) -> QuerySet[Job]:
    jobs = _jobs().filter(state=state)
    return jobs if state == State.QUEUED else jobs.filter(due_at__lte=times.now())


def _in_lines() -> QuerySet[Job]:
    return _jobs().filter(line__isnull=False, position__isnull=False)


def oldest_of_each_lane() -> Iterator[Job]:
    for state in (State.QUEUED, State.WAITING):
        jobs, lane = _jobs().filter(state=state).order_by("lane", "due_at").only(*_FOR_SHOW), ""
        while job := jobs.filter(lane__gt=lane).first():
            yield job
            lane = job.lane


def _job_ahead(db: Session, job: Job, policy: Policy) -> Blocker | None:
    first = lines.firsts(db, [job.line], policy).get(job.line) if job.line and job.position else None
    if first is None or first.id == job.pk.hex:
        return None
    if first.state == State.DEAD:
        return Blocker(_("A dead letter blocks its line until it is replayed or discarded."), UUID(first.id))
    return Blocker(_("Another job has the turn in its line."), UUID(first.id))


def _limit_reached(db: Session, job: Job, policy: Policy) -> Blocker | None:
    limiter = Limiter(db, policy, paced=job.state == State.WAITING)
    for use in _uses(policy, limiter, {job.tenant_key or NO_TENANT} - {NO_TENANT}):
        if use.used >= use.most:
            return Blocker(_("It waits for the limit %(name)s = %(limit)s.") % use._asdict())
    if not limiter.room():
        return Blocker(_("It waits for the limit release_per_second = %g.") % policy.release_per_second)
    return None


def _uses(policy: Policy, limiter: Limiter, tenants: set[str]) -> Iterator[Use]:
    limiter.load_tenants(tenants)
    slots = {
        "max_concurrency": limiter.running.total(),
        "tenant_concurrency": max((limiter.running[tenant] for tenant in tenants), default=0),
    }
    for name, used in slots.items():
        if most := getattr(policy, name):
            yield Use(policy.name, name, str(most), used, most)
    for name, windows in (
        ("max_rate", [limiter.window()]),
        ("tenant_rate", list(map(limiter.window, tenants))),
    ):
        if rate := getattr(policy, name):
            used = max((window.used for window in windows if window), default=0)
            yield Use(policy.name, name, rate, used, rates.parse(rate).starts)
