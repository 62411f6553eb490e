"""Converting between the core's records and the job tables' rows, for the statements written as SQL."""

import json
from collections.abc import Sequence
from typing import Any

from django.db.models import QuerySet

from celery_resilient.core import clock, encryption, grouping, records
from celery_resilient.core.checkpoints import Checkpoint
from celery_resilient.core.decision import INTERRUPTIONS, Cause, Progress
from celery_resilient.core.records import (
    AttemptRecord,
    Claim,
    Death,
    ErrorInfo,
    Interruption,
    Labels,
    NewJob,
    Outcome,
    Uniqueness,
)
from celery_resilient.core.states import State
from celery_resilient.core.text import digest
from celery_resilient.core.workflows import children_gate
from django_celery_resilient.ledger.session import Row, Session
from django_celery_resilient.models import Attempt, DeadLetter, Job, Step
from django_celery_resilient.models.job import Labelled

_LETTER_LABELS = [field.name for field in Labelled._meta.fields]

CLAIM_COLUMNS = (
    *("id", "message", "due_at", "waiting_for", "idempotency_key"),
    *("failures", "retries", "crashes", "started_at", "expires_at"),
    *("outcome", "result", "interruption", "replays", "restarts", "recorded_attempts"),
    *("parent_id", "cancel_requested_at"),
    *Labels._fields,
    "uniqueness",
)


def labels(labels: Labels) -> dict[str, Any]:
    tenant_key = labels.grouping and grouping.tenant_key(labels.tenant)
    return labels._asdict() | {"lane": labels.lane, "tenant_key": tenant_key}


def new_job(db: Session, new: NewJob, now: object) -> dict[str, Any]:
    job = new.job
    row = labels(job.labels) | {
        "id": job.id,
        "idempotency_key": job.idempotency_key,
        "message": new.message,
        "state": new.state.value,
        "due_at": db.time(new.due_at),
        "waiting_for": Cause.ETA.value if new.state is State.WAITING else None,
        "token": job.token if new.state is State.INLINE else None,
        "retries": job.progress.retries,
        "started_at": db.time(job.progress.started_at),
        "expires_at": db.time(job.progress.expires_at),
        "uniqueness": job.uniqueness and job.uniqueness.pack(),
        "unmerged": job.uniqueness and job.uniqueness.key,
        "position": None,
        "for_breaker": new.for_breaker,
        "created_at": now,
        "updated_at": now,
    }
    if child := new.child:
        row |= {"parent_id": child.parent_id, "fanout": child.fanout_id, "child_number": child.number}
        row |= {"waiting_for": Cause.PARENT.value, "gate": children_gate(child.fanout_id), "due_at": None}
    return row


def claim(db: Session, row: Sequence[Any], token_prefix: str) -> Claim:
    """Read a row of `CLAIM_COLUMNS`."""
    pk, message, due_at, waited_for, key, failures, retries, crashes, started, expires = row[:10]
    outcome, result, interruption, replays, restarts, recorded_attempts = row[10:16]
    parent_id, cancel_requested_at = row[16:18]
    job_id = str(pk).replace("-", "")
    progress = records.NO_PROGRESS
    if failures or retries or crashes or started or expires:
        progress = Progress(failures, retries, crashes, db.epoch(started), db.epoch(expires))
    job = records.Job(
        job_id,
        Labels._make(row[18:-1]),
        key,
        token_prefix + job_id[-12:],
        progress,
        outcome and Outcome(State(outcome), bytes(result or b"")),
        interruption and _interruption(*json.loads(interruption)),
        replays,
        restarts,
        recorded_attempts,
        resumed=bool(waited_for or outcome),
        parent_id=parent_id and str(parent_id).replace("-", ""),
        cancel_requested=bool(cancel_requested_at),
        was_interrupted=waited_for in INTERRUPTIONS,
        uniqueness=row[-1] and Uniqueness.unpack(row[-1]),
    )
    return Claim(job, bytes(message or b""), db.epoch(due_at) or 0, waited_for and Cause(waited_for))


def unique_keys(jobs: QuerySet[Job]) -> set[str]:
    stored = jobs.filter(uniqueness__isnull=False).values_list("uniqueness", flat=True)
    return {Uniqueness.unpack(str(each)).key for each in stored}


def progress(db: Session, job: records.Job) -> dict[str, Any]:
    """The columns that a holder keeps up to date."""
    return {
        "failures": job.progress.failures,
        "retries": job.progress.retries,
        "crashes": job.progress.crashes,
        "started_at": db.time(job.progress.started_at),
        "interruption": None,
    }


def attempt(db: Session, job: records.Job, record: AttemptRecord) -> Row:
    """The job's next line of history. Its sequence number makes a repeated write overwrite the first."""
    values = record._asdict()
    values |= _error(values.pop("error"))
    values |= {
        "job_id": job.id,
        "sequence": job.recorded_attempts + 1,
        "started_at": db.time(record.started_at),
        "until": db.time(record.until),
        "ended_at": db.time(clock.now()),
    }
    return Row(Attempt, values, unique=("job_id", "sequence"))


def step(db: Session, job: records.Job, checkpoint: Checkpoint) -> Row:
    values = checkpoint._asdict() | {
        "job_id": job.id,
        "slot": digest(checkpoint.key),
        "value": encryption.encrypt(checkpoint.value),
        "started_at": db.time(checkpoint.started_at),
        "until": db.time(checkpoint.until),
        "updated_at": db.time(clock.now()),
    }
    return Row(Step, values, unique=("job_id", "slot"))


def letter(db: Session, job: records.Job, record: AttemptRecord, death: Death) -> Row:
    error, now = record.error, db.time(clock.now())
    values = {name: getattr(job.labels, name) for name in _LETTER_LABELS} | _error(error)
    values |= {
        "job_id": job.id,
        "replayable": bool(job.labels.replayable),
        "status": DeadLetter.Status.OPEN.value,
        "reason": death.reason,
        "why": record.why,
        "step": record.step,
        "kind": digest(job.labels.task_name, error.error_type, error.place),
        "errbacks_ran": death.errbacks,
        "timed_out": record.cause is Cause.TIMEOUT,
        "completed": death.completed,
        "created_at": now,
        "died_at": now,
    }
    return Row(DeadLetter, values, unique=("job_id",), keep=("created_at",))


def _error(error: ErrorInfo) -> dict[str, Any]:
    return error._asdict() | {"error_payload": encryption.encrypt(error.error_payload)}


def _interruption(cause: str, *details: Any) -> Interruption:
    return Interruption(Cause(cause), *details)
