"""Claiming a lane's first due jobs, past pauses and breakers. `flow` claims where limits or order apply."""

import math
from collections.abc import Sequence

from django.db.models import BigIntegerField, Case, Value, When

from celery_resilient.core import clock, records
from celery_resilient.core.lanes import Lane
from celery_resilient.core.records import Claim
from celery_resilient.core.states import State
from celery_resilient.policy import Policy
from django_celery_resilient import times
from django_celery_resilient.ledger import gates, lines, rows, transitions
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import Row, Session, Statement
from django_celery_resilient.models import Job, JobProgress

_ROUNDING = 0.00001
_NEXT_DUE = """SELECT MIN("due_at") FROM "resilient_job"
    WHERE "state" = '{state}' AND "lane" = {{lane}} AND "due_at" > {{after}}"""


def claim(lane: Lane, worker: str, most: int, since: float, policy: Policy) -> tuple[list[Claim], float]:
    with session() as db:
        if lane.state is not State.UNNOTIFIED and gates.may_hold(lane, policy):
            most, has_held = gates.hold_due(db, lane, policy, most)
            if not most:
                return [], since if has_held else math.inf
        began = clock.now()
        claims = transitions.claim(db, lane, worker, most, due(db, lane, since))
        if len(claims) == most:
            return claims, claims[-1].due_at
        return claims, next_due(db, lane, began)


def relabel(job: records.Job) -> None:
    with session() as db:
        row, line = db.rows(Job).filter(pk=job.id, token=job.token), job.labels.line
        at_the_end = line and lines.next_positions(db, [line])[0]
        # The position comes first, because MySQL would let it see the new line.
        position = Case(
            When(line=line, then="position"), default=Value(at_the_end), output_field=BigIntegerField()
        )
        row.update(position=position, **rows.labels(job.labels))


def report(job: records.Job, report: records.ProgressReport) -> None:
    with session() as db:
        values = {"job_id": job.id, **report._asdict(), "updated_at": db.time(clock.now())}
        held = Statement(
            'SELECT 1 FROM "resilient_job" WHERE "id" = %s AND "token" = %s', (job.id, job.token)
        )
        db.fenced(held, Row(JobProgress, values, unique=("job_id",)))


def renew_inline(job: records.Job, until: float) -> bool:
    with session() as db:
        inline = db.rows(Job).filter(pk=job.id, token=job.token, state=State.INLINE)
        return bool(inline.update(due_at=times.moment(until)))


def stored_as_others(jobs: Sequence[records.Job]) -> list[records.Job]:
    with session() as db:
        stored = (
            db.rows(Job).filter(pk__in=[job.id for job in jobs]).values_list("idempotency_key", flat=True)
        )
        keys = set(stored)
    return [job for job in jobs if job.idempotency_key not in keys]


def next_due(db: Session, lane: Lane, after: float) -> float:
    """The first time after `after` at which one of the lane's jobs falls due. Infinite if there is none."""
    if lane.state is State.QUEUED:
        return math.inf
    [(first,)] = db.select(_NEXT_DUE.format(state=lane.state), {"lane": lane.id, "after": db.time(after)})
    return db.epoch(first) or math.inf


def due(db: Session, lane: Lane, since: float) -> Statement:
    """The condition that a lane's job has fallen due since `since`.

    Starting at `since` skips the index entries of claimed jobs, which a long transaction keeps alive.
    """
    # A queued job is due whatever its sender's clock said.
    until = math.inf if lane.state is State.QUEUED else clock.now()
    return Statement('"due_at" BETWEEN %s AND %s', [db.time(since - _ROUNDING), db.time(until)])
