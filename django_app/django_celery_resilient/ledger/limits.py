"""A policy's limits: how many more of its jobs may start, in all and for each tenant.

Slots are counted from the jobs' states, so none can leak. Starts are counted in `windows`.
"""

import collections
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from celery_resilient.core import clock, grouping, rates, records
from celery_resilient.core.grouping import NO_TENANT
from celery_resilient.core.rates import Rate, Window
from celery_resilient.core.records import Permit
from celery_resilient.core.states import EXECUTING
from celery_resilient.core.text import digest
from celery_resilient.policy import Policy
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import Session
from django_celery_resilient.ledger.windows import Windows
from django_celery_resilient.models import Counter

_SLOTS_IN_USE = " UNION ALL ".join(
    f"""SELECT "tenant_key" FROM "resilient_job" WHERE "state" = '{state}' AND "policy" = %s"""
    for state in EXECUTING
)
_WHOLE_POLICY, _PACE = "", "pace"
_START_WITHIN = 2 / 3
"""The share of its grace in which a job must reach its body. The rest is for the body to get going."""


class Limiter:
    """A policy's limits at one moment. Tenants are given by their keys."""

    def __init__(self, db: Session, policy: Policy, *, paced: bool = False) -> None:
        """`paced` adds `release_per_second` to the limits."""
        self._policy, self._now = policy, clock.now()
        self._windows = Windows(db, policy.name, self._now)
        self.running: collections.Counter[str | None] = collections.Counter()
        if policy.max_concurrency or policy.tenant_concurrency:
            rows = db.execute_often(_SLOTS_IN_USE, [policy.name] * len(EXECUTING)).fetchall()
            self.running.update(tenant for (tenant,) in rows)
        if policy.max_rate:
            self._windows.load([_WHOLE_POLICY], rates.parse(policy.max_rate))
        if paced and policy.release_per_second:
            self._windows.load([_PACE], Rate.pace(policy.release_per_second))

    def load_tenants(self, tenants: Collection[str]) -> None:
        if self._policy.tenant_rate and (keys := list({*tenants} - {NO_TENANT, *self._windows})):
            self._windows.load(keys, rates.parse(self._policy.tenant_rate))

    def window(self, tenant: str = _WHOLE_POLICY) -> Window | None:
        return self._windows.get(tenant)

    def room(self) -> float:
        """How many more jobs the limits of the whole policy allow."""
        slots = (self._policy.max_concurrency or math.inf) - self.running.total()
        starts = (self._windows[key].room for key in (_WHOLE_POLICY, _PACE) if key in self._windows)
        return max(min([slots, *starts]), 0)

    def room_for(self, tenant: str) -> float:
        """How many more jobs the limits of a loaded tenant allow."""
        if tenant == NO_TENANT:
            return math.inf
        slots = (self._policy.tenant_concurrency or math.inf) - self.running[tenant]
        return max(min(slots, self._windows[tenant].room if tenant in self._windows else math.inf), 0)

    def opens_at(self) -> float:
        """The first time at which a full window has room again. It is infinite if none is full."""
        return min((each.opens_at for each in self._windows.values() if not each.room), default=math.inf)

    def count(self, jobs: Sequence[records.Job]) -> None:
        """Count jobs that are about to start, and give each its permit."""
        for job in jobs:
            tenant = grouping.tenant_key(job.labels.tenant)
            self.running[tenant] += 1
            counted = [key for key in {_WHOLE_POLICY, tenant} if key in self._windows]
            if counted:
                grace = min(self._windows[key].rate.grace for key in counted)
                job.permit = Permit(self._now + grace * _START_WITHIN, self._now + grace, self._policy)
                for key in counted:
                    self._windows[key].add(job.permit.counted_at, 1)
            if _PACE in self._windows:
                self._windows[_PACE].add(self._now, 1)

    def uncount(self, job: records.Job) -> bool:
        """Take back a job's start, and say whether each of its windows has room for it again."""
        tenant, permit, job.permit = grouping.tenant_key(job.labels.tenant), job.permit, None
        self.load_tenants([tenant])
        keys = {_WHOLE_POLICY, tenant} & self._windows.keys()
        taken_back = {key for key in keys if permit and self._windows[key].remove(permit.counted_at)}
        return all(self._windows[key].room for key in keys - taken_back)

    def save(self) -> None:
        self._windows.save()


@contextmanager
def locked(db: Session, policy: Policy, *, paced: bool = False) -> Iterator[Limiter]:
    """A transaction in which no other worker claims the policy's limited or ordered jobs.

    Taking the lock writes nothing, and it ends with the transaction whatever becomes of the worker.
    """
    name = digest("limits", policy.name)
    with db.atomic():
        if db.vendor == "postgresql":
            db.execute_often("SELECT 1 FROM pg_advisory_xact_lock(%s::bigint)", [int(name[:15], 16)])
        elif db.vendor == "mysql":  # On SQLite, a transaction locks the whole database.
            Counter.locked(f"limits:{name}", db.alias)
        limiter = Limiter(db, policy, paced=paced)
        yield limiter
        limiter.save()


def renew(job: records.Job) -> bool:
    assert job.permit
    # On a copy, so that a call that fails can be repeated.
    late = records.Job(job.id, job.labels, job.idempotency_key, permit=job.permit)
    with session() as db, locked(db, job.permit.policy) as limiter:
        if has_room := limiter.uncount(late):
            limiter.count([late])
    job.permit = late.permit
    return has_room


def refund(jobs: Sequence[records.Job]) -> None:
    for policy in {job.permit.policy for job in jobs if job.permit}:
        with session() as db, locked(db, policy) as limiter:
            for job in jobs:
                if job.permit and job.permit.policy == policy:
                    limiter.uncount(job)
