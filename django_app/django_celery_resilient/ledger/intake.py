"""How jobs enter the ledger, and how a worker takes one."""

import json
from collections.abc import Sequence
from typing import Any

from celery_resilient.core import clock, records
from celery_resilient.core.decision import Cause, Progress
from celery_resilient.core.identity import derived_id
from celery_resilient.core.message import Message
from celery_resilient.core.records import Interruption, Labels, Outcome, Parcel, State, Ticket
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.lanes import lane_of
from django_celery_resilient.ledger.session import Session
from django_celery_resilient.models import Job

_BYTES_A_STATEMENT = 1_000_000
_ROWS_A_STATEMENT = 30  # SQLite may allow only 999 parameters

_TAKE = """UPDATE "resilient_job"
    SET "state" = 'running', "token" = %s, "worker" = %s, "updated_at" = %s,
        "due_at" = NULL, "lane" = NULL, "waiting_for" = NULL
    WHERE "id" = %s AND "generation" = %s AND ("state" IN ('waiting', 'queued') OR "token" = %s)"""

_KNOWN = (
    *("idempotency_key", "failures", "retries", "crashes", "replays", "started_at", "expires_at"),
    *("restarts", "ending", "result", "interruption", *Labels._fields),
)
_READ = f"""SELECT "{'", "'.join(_KNOWN)}" FROM "resilient_job" WHERE "id" = %s"""


def claim(ticket: Ticket, job: records.Job, message: Message) -> records.Job | None:
    with session() as db:
        held = {"state": State.RUNNING, "token": ticket.token, "worker": ticket.worker}
        if ticket.stamp.generation == 0 and db.insert_new(Job, [row(db, job, message) | held]):
            return job
        # The token's own match lets a claim be repeated when the answer to its commit was lost.
        holder = (ticket.token, ticket.worker, db.time(clock.now()))
        bid = (*holder, job.id, ticket.stamp.generation, ticket.token)
        if db.execute_often(_TAKE, bid).rowcount:
            return _read(db, job.id, ticket.token)
    if ticket.may_repeat:
        return claim(ticket._replace(may_repeat=False), _as_another(job, ticket.token), message)
    return None


def park(parcels: Sequence[Parcel]) -> None:
    _store(parcels, {"state": State.WAITING, "generation": 1})


def back_up(parcels: Sequence[Parcel]) -> None:
    _store(parcels, {"state": State.QUEUED, "deliveries": 1})


def relabel(job: records.Job) -> None:
    with session() as db:
        db.rows(Job).filter(pk=job.id, token=job.token).update(**job.labels._asdict())


def claimed(tickets: Sequence[Ticket]) -> set[str]:
    with session() as db:
        running = db.rows(Job).filter(state=State.RUNNING, worker=tickets[0].worker)
        return {ticket.token for ticket in tickets}.intersection(running.values_list("token", flat=True))


def _store(parcels: Sequence[Parcel], state: dict[str, Any]) -> None:
    with session() as db:
        batch: list[dict[str, Any]] = []
        for parcel in parcels:
            new = _waiting_row(db, parcel) | state
            if not parcel.may_repeat:
                batch.append(new)
            elif not db.insert_new(Job, [new]):
                another = parcel._replace(job=_as_another(parcel.job, parcel.job.token))
                batch.append(_waiting_row(db, another) | state)
            if len(batch) == _ROWS_A_STATEMENT or (batch and len(new["message"]) > _BYTES_A_STATEMENT // 4):
                db.insert_new(Job, batch)
                batch = []
        if batch:
            db.insert_new(Job, batch)


def _as_another(job: records.Job, token: str) -> records.Job:
    """The same message sent a second time on purpose."""
    job_id = derived_id(job.id, token)
    return records.Job(job_id, job.labels, job_id, job.token, job.progress)


def _waiting_row(db: Session, parcel: Parcel) -> dict[str, Any]:
    labels = parcel.job.labels
    lane = lane_of(labels.app, labels.policy, labels.queue)
    wait = {"lane": lane, "due_at": db.time(parcel.due_at), "waiting_for": parcel.cause}
    return row(db, parcel.job, parcel.message) | wait | {"failures": parcel.job.progress.failures}


def row(db: Session, job: records.Job, message: Message | None = None) -> dict[str, Any]:
    now = db.time(clock.now())
    return job.labels._asdict() | {
        "id": job.id,
        "idempotency_key": job.idempotency_key,
        "message": message and message.pack(),
        "retries": job.progress.retries,
        "created_at": now,
        "updated_at": now,
        "started_at": db.time(job.progress.started_at),
        "expires_at": db.time(job.progress.expires_at),
    }


def _read(db: Session, job_id: str, token: str) -> records.Job:
    known = db.execute_often(_READ, [job_id]).fetchone()
    key, failures, retries, crashes, replays, started, expires, *rest = known
    restarts, ending, result, noted, *labels = rest
    cause, *details = json.loads(noted) if noted else [None]
    return records.Job(
        id=job_id,
        labels=Labels(*labels)._replace(replayable=bool(labels[-1])),
        idempotency_key=key,
        token=token,
        progress=Progress(failures, retries, crashes, db.epoch(started), db.epoch(expires)),
        outcome=ending and Outcome(State(ending), bytes(result)),
        interruption=cause and Interruption(Cause(cause), *details),
        replays=replays,
        restarts=restarts,
        resumed=True,
    )
