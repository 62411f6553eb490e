"""Claiming from a lane under flow control: limits, tenants' turns and order."""

from collections.abc import Sequence

from django.db.models import F
from django.db.models.functions import Abs

from celery_resilient.core import clock
from celery_resilient.core.lanes import Demand, Lane
from celery_resilient.core.records import Claim, Labels
from celery_resilient.core.states import State
from celery_resilient.policy import Policy
from django_celery_resilient import times
from django_celery_resilient.ledger import gates, limits, lines, queue, rows, transitions, turns
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.limits import Limiter, refund, renew
from django_celery_resilient.ledger.session import Session
from django_celery_resilient.models import Job

__all__ = ["claim", "refund", "regroup", "renew", "stale"]

_AT_ONCE = 0.0
_REGROUPED = (
    "policy",
    "partition",
    "arguments",
    "needs_keys",
    "grouping",
    "tenant",
    "tenant_key",
    "line",
    "lane",
)


def claim(lane: Lane, worker: str, demand: Demand, policy: Policy) -> tuple[list[Claim], float]:
    rotation, most, has_held = demand.rotation, demand.most, False
    with session() as db:
        # Only a line's first job may be held, or a breaker could pick a probe whose turn it is not.
        if gates.may_hold(lane, policy) and not (rotation and rotation.grouping.is_ordered):
            free, has_held = gates.hold_due(db, lane, policy, most)
            most = most if rotation else free
        with limits.locked(db, policy, paced=lane.state is State.WAITING) as limiter:
            claims, goes_on = _claim(db, lane, worker, demand._replace(most=most), policy, limiter)
            limiter.count([each.job for each in claims])
            _count_under(db, policy, claims)
        if goes_on or has_held:
            return claims, _AT_ONCE
        return claims, min(limiter.opens_at(), queue.next_due(db, lane, clock.now()))


def stale(lane: Lane, grouping: str, most: int) -> list[Claim]:
    with session() as db:
        jobs = db.rows(Job).filter(state=lane.state)
        if lane.state is State.HELD:
            jobs = jobs.filter(task_name=lane.task_name).exclude(grouping=grouping)
        else:
            jobs = jobs.filter(lane=lane.id).order_by("due_at")
        if not (ids := [pk.hex for pk in jobs.values_list("pk", flat=True)[:most]]):
            return []
        among, columns = db.among(ids), ", ".join(f'"{name}"' for name in rows.CLAIM_COLUMNS)
        found = db.execute_often(
            f'SELECT {columns} FROM "resilient_job" WHERE "id" {among.sql}', among.params
        )
        return [rows.claim(db, row, "") for row in found.fetchall()]


def regroup(state: State, labels: dict[str, Labels]) -> int:
    assignments = ", ".join(f'"{name}" = %s' for name in (*_REGROUPED, "position"))
    with session() as db, db.atomic():
        locked = db.unlocked_rows(Job).filter(pk__in=labels)
        found = [
            job
            for job in locked.only("state", "line", "position", "created_at", "due_at")
            if job.state == state
        ]
        for job in found:
            columns = rows.labels(labels[job.pk.hex])
            # Jobs that were sent together share `created_at`, but not the time at which they were queued.
            sent_at = job.due_at if state is State.QUEUED and job.due_at else job.created_at
            position = (job.position or lines.position_at(times.epoch(sent_at))) if columns["line"] else None
            position = position and (position if job.line == columns["line"] else abs(position))
            db.execute_often(
                f'UPDATE "resilient_job" SET {assignments} WHERE "id" = %s',
                [*(columns[name] for name in _REGROUPED), position, job.pk.hex],
            )
    return len(found)


def _claim(
    db: Session, lane: Lane, worker: str, demand: Demand, policy: Policy, limiter: Limiter
) -> tuple[list[Claim], bool]:
    """Claim what the limiter has room for, and say whether another look may find more."""
    room = limiter.room()
    # Jobs that are claimed ahead leave half of what the limits allow to other workers.
    most = int(min(demand.most, room, max(demand.free_slots, room / 2, 1)))
    if not most:
        return [], False
    if demand.rotation is None:
        claims = transitions.claim(db, lane, worker, most, queue.due(db, lane, 0))
        return claims, most == len(claims) < room
    look = turns.Look(db, lane, policy, limiter, demand.rotation)
    chosen, held = look.choose(most), 0
    if chosen and gates.may_hold(lane, policy):
        jobs = db.rows(Job).filter(pk__in=chosen)
        held = gates.hold_stopped(db, lane, policy, jobs)[1]
        if held and demand.rotation.grouping.is_ordered:
            jobs.filter(pk__in=[job.pk for job in jobs.only("state") if job.state == State.HELD]).update(
                position=-Abs(F("position"))
            )
    claims = transitions.claim_chosen(db, lane, worker, chosen) if chosen else []
    return claims, look.goes_on(claimed=bool(claims or held)) and len(claims) < room


def _count_under(db: Session, policy: Policy, claims: Sequence[Claim]) -> None:
    """Store the policy's name on claimed jobs that have another.

    A job takes a slot of the policy that its code has now, whatever it was stored with.
    """
    if policy.has_limits and (
        ids := [each.job.id for each in claims if each.job.labels.policy != policy.name]
    ):
        db.rows(Job).filter(pk__in=ids).update(policy=policy.name)
