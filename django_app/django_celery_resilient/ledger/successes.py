"""When a breaker's latest jobs and steps succeeded.

Healthy jobs write nothing for the breaker, so their own rows are the record. If `keep_succeeded` has rows
pruned while the breaker would still count them, their times are kept.
"""

from collections import defaultdict
from collections.abc import Sequence

from django.db.models import QuerySet

from celery_resilient.core import clock
from celery_resilient.core.breaker import MEMORY
from celery_resilient.core.states import State
from django_celery_resilient import times
from django_celery_resilient.ledger.session import Session
from django_celery_resilient.models import Circuit, Job, PrunedSuccesses, Step

_MOST_KEPT = 2000
"""For each breaker. It is the whole window of one that opens at 500 failures."""


def latest(db: Session, circuit: Circuit, most: int) -> list[float]:
    found = db.rows(PrunedSuccesses).filter(pk=circuit.pk).values_list("times", flat=True).first() or []
    jobs = _jobs(db).filter(policy=circuit.policy, partition=circuit.partition)
    for rows in (jobs, _steps(db).filter(circuit=circuit.pk)):
        newest = rows.order_by("-updated_at").values_list("updated_at", flat=True)[:most]
        found += [times.epoch(when) for when in newest]
    return _recent(found)[-most:]


def keep_times_of(db: Session, job_ids: Sequence[str]) -> None:
    """Call it before the jobs are deleted, in the same transaction."""
    found = defaultdict(list)
    jobs = db.rows(Job).filter(pk__in=job_ids, for_breaker=True, updated_at__gt=times.now(-MEMORY))
    for policy, partition, when in jobs.values_list("policy", "partition", "updated_at"):
        found[Circuit.id_of(policy, partition)].append(times.epoch(when))
    for circuit, when in _steps(db).filter(job_id__in=job_ids).values_list("circuit", "updated_at"):
        if circuit:
            found[circuit].append(times.epoch(when))
    if not found:
        return
    rows, now = db.rows(PrunedSuccesses), times.now()
    rows.bulk_create([PrunedSuccesses(pk, [], now) for pk in sorted(found)], ignore_conflicts=True)
    kept = list(rows.select_for_update().filter(pk__in=found).order_by("pk"))
    for each in kept:
        each.times, each.updated_at = _recent(each.times + found[each.pk])[-_MOST_KEPT:], now
    rows.bulk_update(kept, ["times", "updated_at"])


def prune(db: Session) -> None:
    db.rows(PrunedSuccesses).filter(updated_at__lt=times.now(-MEMORY)).delete()


def _jobs(db: Session) -> QuerySet[Job]:
    return db.rows(Job).filter(state=State.SUCCEEDED, for_breaker=True, updated_at__gt=times.now(-MEMORY))


def _steps(db: Session) -> QuerySet[Step]:
    return db.rows(Step).filter(updated_at__gt=times.now(-MEMORY))


def _recent(moments: list[float]) -> list[float]:
    since = clock.now() - MEMORY
    return sorted(when for when in moments if when > since)
