"""What a job's holder writes. Every statement checks the holder's token."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from django.db.models import F

from celery_resilient.core import clock, records
from celery_resilient.core.decision import Cause
from celery_resilient.core.message import Message
from celery_resilient.core.records import (
    AttemptRecord,
    Checkpoint,
    Death,
    Finished,
    Interruption,
    Outcome,
    State,
)
from celery_resilient.core.text import digest
from django_celery_resilient import conf
from django_celery_resilient.ledger import revocations, steps
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.lanes import lane_of, make_due
from django_celery_resilient.ledger.session import Row, Session, Statement
from django_celery_resilient.models import Attempt, DeadLetter, Job
from django_celery_resilient.models.job import Labelled

_LETTER_LABELS = [field.name for field in Labelled._meta.fields]

_FINISH = """UPDATE "resilient_job"
    SET "started_at" = COALESCE("started_at", "updated_at"),
        "state" = %s, "due_at" = %s, "updated_at" = %s, "token" = NULL, "worker" = NULL,
        "ending" = NULL, "result" = NULL, "interruption" = NULL{erase}
    WHERE "id" {ids} AND "token" {tokens}"""
_ERASE = """, "message" = NULL, "arguments" = '', "stamps" = NULL"""
_FINISHED = 'SELECT "id" FROM "resilient_job" WHERE "id" {ids} AND "state" = %s'
_ERASE_STEPS = 'UPDATE "resilient_step" SET "value" = NULL WHERE "job_id"'
_RESOLVE = (
    'UPDATE "resilient_dead_letter" SET "status" = %s, "closed_at" = %s, "original" = NULL WHERE "job_id"'
)


def wait(
    job: records.Job,
    entry: AttemptRecord,
    message: Message | None = None,
    checkpoint: Checkpoint | None = None,
) -> bool:
    with session() as db:
        changes: dict[str, Any] = {"due_at": db.time(entry.until)}
        if message:
            changes |= {
                "message": message.pack(),
                "queue": job.labels.queue,
                "arguments": job.labels.arguments,
            }
            changes["expires_at"] = db.time(job.progress.expires_at)
        lane = lane_of(job.labels.app, job.labels.policy, job.labels.queue)
        return let_go(db, job, entry, changes | {"state": State.WAITING, "lane": lane}, checkpoint)


def let_go(
    db: Session,
    job: records.Job,
    entry: AttemptRecord,
    changes: dict[str, Any],
    checkpoint: Checkpoint | None = None,
) -> bool:
    """Give the job up, and outdate every message that has been sent for it."""
    changes = changes | {"waiting_for": entry.cause, "token": None, "worker": None, "deliveries": 0}
    changes["partition"] = job.labels.partition  # A chunk's is that of the item it has come to.
    return _go_on(db, job, entry, _update(db, job, changes, ', "generation" = "generation" + 1'), checkpoint)


def again(job: records.Job, entry: AttemptRecord, checkpoint: Checkpoint | None = None) -> bool:
    with session() as db:
        return _go_on(db, job, entry, _update(db, job, {}), checkpoint)


def conclude(job: records.Job, outcome: Outcome) -> bool:
    with session() as db:
        return db.fenced(_update(db, job, {"ending": outcome.state, "result": outcome.value}))


def bury(job: records.Job, entry: AttemptRecord, death: Death) -> bool:
    with session() as db:
        sql, params = _update(db, job, {"ending": State.DEAD, "result": death.error})
        once = Statement(f"""{sql} AND ("ending" IS NULL OR "ending" <> 'dead')""", params)
        if db.fenced(once, _attempt(db, job, entry), _letter(db, job, entry, death)):
            return True
        return db.rows(Job).filter(pk=job.id, token=job.token).exists()


def finish(finished: Sequence[Finished]) -> None:
    alike = defaultdict(list)
    for job in finished:
        alike[job[2:]].append(job)
    with session() as db:
        for jobs in alike.values():
            _mark_told(db, jobs)


def release(token: str, interruption: Interruption, *, unless_locked: bool = False) -> bool:
    with session() as db, db.atomic():
        rows = db.free_rows(Job) if unless_locked else db.rows(Job).select_for_update()
        held = rows.filter(state=State.RUNNING, token=token)
        held_ids = list(held.values_list("pk", flat=True))
        held = db.rows(Job).filter(pk__in=held_ids)
        held.filter(started_at=None).update(started_at=F("updated_at"))
        return bool(
            revocations.cancel(held.filter(revoked=True))
            or make_due(
                held,
                generation=F("generation") + 1,
                crashes=F("crashes") + int(interruption.cause is Cause.CRASH),
                waiting_for=interruption.cause,
                interruption=json.dumps(interruption),
            )
        )


def _go_on(
    db: Session, job: records.Job, entry: AttemptRecord, update: Statement, checkpoint: Checkpoint | None
) -> bool:
    """Write on the way to another run, which a job that was revoked as it ran must not get."""
    rows = [_attempt(db, job, entry), *([steps.row(db, job, checkpoint)] if checkpoint else [])]
    if db.fenced(Statement(f'{update.sql} AND NOT ("revoked" AND "ending" IS NULL)', update.params), *rows):
        return True
    with db.atomic():
        revocations.cancel(db.rows(Job).select_for_update().filter(pk=job.id, token=job.token, revoked=True))
    return False


def _update(db: Session, job: records.Job, changes: dict[str, Any], more: str = "") -> Statement:
    changes = changes | {
        "failures": job.progress.failures,
        "retries": job.progress.retries,
        "started_at": db.time(job.progress.started_at),
        "updated_at": db.time(clock.now()),
        "interruption": None,
    }
    assignments = ", ".join(f'"{column}" = %s' for column in changes)
    sql = f'UPDATE "resilient_job" SET {assignments}{more} WHERE "id" = %s AND "token" = %s'
    return Statement(sql, [*changes.values(), job.id, job.token])


def _attempt(db: Session, job: records.Job, entry: AttemptRecord) -> Row:
    values = entry._asdict()
    values |= values.pop("failure")._asdict()
    values |= {"started_at": db.time(entry.started_at), "until": db.time(entry.until)}
    return Row(Attempt, values | {"job_id": job.id, "ended_at": db.time(clock.now())})


def _letter(db: Session, job: records.Job, entry: AttemptRecord, death: Death) -> Row:
    failure, now = entry.failure, db.time(clock.now())
    values = {name: getattr(job.labels, name) for name in _LETTER_LABELS} | failure._asdict()
    values |= {
        "job_id": job.id,
        "status": DeadLetter.Status.OPEN.value,
        "reason": death.reason,
        "why": entry.why,
        "step": entry.step,
        "kind": digest(job.labels.task_name, failure.error_type, failure.place),
        "errbacks_ran": death.errbacks,
        "timed_out": entry.cause is Cause.TIMEOUT,
        "completed": death.completed,
        "created_at": now,
        "died_at": now,
    }
    return Row(DeadLetter, values, unique=("job_id",), keep=("created_at",))


def _mark_told(db: Session, alike: Sequence[Finished]) -> None:
    """Unless they died, also erase the jobs' payloads and step values, and resolve their letters."""
    kind, now = alike[0], clock.now()
    ids, tokens = db.among([job.job_id for job in alike]), db.among([job.token for job in alike])
    prune_at, erase, followers = None, "", []
    if kind.state != State.DEAD:
        prune_at, erase = now + (conf.KEEP_CLOSED if kind.replayed else kind.keep), _ERASE
        followers += [Statement(_ERASE_STEPS)] * kind.has_steps
        followers += [Statement(_RESOLVE, [DeadLetter.Status.RESOLVED.value, db.time(now)])] * kind.replayed
    db.update_each(
        Statement(
            _FINISH.format(erase=erase, ids=ids.sql, tokens=tokens.sql),
            [kind.state, db.time(prune_at), db.time(now), *ids.params, *tokens.params],
        ),
        Statement(_FINISHED.format(ids=ids.sql), [*ids.params, kind.state]),
        *followers,
    )
