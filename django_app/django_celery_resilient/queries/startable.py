"""How many of the due jobs under flow control a free worker could start now."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from celery.utils.functional import chunks
from django.db.models import Count, Min

from celery_resilient import policy as policies
from celery_resilient.core import clock
from celery_resilient.core.grouping import NO_TENANT
from celery_resilient.core.states import State
from celery_resilient.policy import Policy
from django_celery_resilient import times
from django_celery_resilient.ledger import lines
from django_celery_resilient.ledger.limits import Limiter
from django_celery_resilient.ledger.session import BATCH, Session
from django_celery_resilient.models import Job
from django_celery_resilient.queries import flow

_MOST_LINES = 5000
"""A lane with more lines is judged by this many of them."""


class Startable(NamedTuple):
    jobs: int
    due_at: float
    """That of the oldest."""


def by_lane() -> dict[tuple[str, str], Startable]:
    """The answer for each state and lane to which a limit or an order applies."""
    in_effect, found = flow.in_effect(), {}
    # Each queue is offered all of a policy's room, and its lanes share that.
    taken: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    with flow.joined_session() as db:
        for first in flow.oldest_of_each_lane():
            policy = in_effect.get(first.policy) or policies.resolve(first.policy or policies.DEFAULTS)
            if first.line or (first.policy and (policy.has_limits or policy.release_per_second)):
                found[first.state, first.lane] = _in_lane(db, first, policy, taken[first.queue, policy.name])
    return found


def _in_lane(db: Session, first: Job, policy: Policy, taken: Counter[str]) -> Startable:
    """`taken` has each tenant's jobs that other lanes have counted, and gains this lane's."""
    limiter = Limiter(db, policy, paced=first.state == State.WAITING)
    room, count, oldest = limiter.room() - taken.total(), 0, math.inf
    if room <= 0:
        return Startable(0, oldest)
    offers = _first_in_lines(db, first, policy) if first.line else _of_tenants(first, policy)
    for page in chunks(offers, BATCH):
        limiter.load_tenants([tenant for tenant, _offer in page])
        for tenant, offer in page:
            if (allowed := limiter.room_for(tenant) - taken[tenant]) > 0:
                more = int(min(offer.jobs, allowed, room - count))
                taken[tenant] += more
                count, oldest = count + more, min(oldest, offer.due_at)
    return Startable(count, oldest)


def _of_tenants(first: Job, policy: Policy) -> Iterator[tuple[str, Startable]]:
    due = flow.due_jobs(first.state).filter(lane=first.lane).order_by()
    per = "tenant_key" if policy.tenant_concurrency or policy.tenant_rate else "lane"
    for key, count, due_at in due.values_list(per).annotate(jobs=Count("*"), oldest=Min("due_at")):
        yield (per == "tenant_key" and key) or NO_TENANT, Startable(count, times.epoch(due_at))


def _first_in_lines(db: Session, first: Job, policy: Policy) -> Iterator[tuple[str, Startable]]:
    """The lane's due jobs that have the turn in their lines, each with its tenant."""
    due = flow.due_jobs(first.state).filter(lane=first.lane).values_list("line", flat=True).distinct()
    # A line's id is a digest, so the first in that order are a random sample.
    sample = [str(line) for line in due.order_by("line")[:_MOST_LINES]]
    scale = 1 if len(sample) < _MOST_LINES else due.count() / _MOST_LINES
    until = math.inf if first.state == State.QUEUED else clock.now()
    for place, head in enumerate(lines.firsts(db, sample, policy).values()):
        if (head.state, head.lane) == (first.state, first.lane) and head.due_at and head.due_at <= until:
            yield head.tenant_key, Startable(round((place + 1) * scale) - round(place * scale), head.due_at)
