"""Checkpoints of jobs' steps."""

from datetime import datetime
from typing import Any

from celery_resilient.core import encryption, records
from celery_resilient.core.records import Checkpoint, StepStatus
from celery_resilient.policy import Policy
from django_celery_resilient import times
from django_celery_resilient.ledger import rows
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import Statement
from django_celery_resilient.models import Circuit, Step

_HELD = 'SELECT 1 FROM "resilient_job" WHERE "id" = %s AND "token" = %s'
_FORGIVE = 'UPDATE "resilient_job" SET "crashes" = 0 WHERE "id" = %s AND "token" = %s'


def load(job: records.Job) -> list[Checkpoint]:
    with session() as db:
        saved = db.rows(Step).filter(job_id=job.id).values(*Checkpoint._fields)
        return [_checkpoint(**row) for row in saved]


def _checkpoint(
    started_at: datetime, status: str, until: datetime | None, value: str | None, **plain: Any
) -> Checkpoint:
    return Checkpoint(
        value=encryption.decrypt(value),
        started_at=times.epoch(started_at),
        status=StepStatus(status),
        until=times.epoch(until),
        **plain,
    )


def save(job: records.Job, checkpoint: Checkpoint, policy: Policy | None = None) -> bool:
    with session() as db:
        step = rows.step(db, job, checkpoint)
        if policy and policy.breaker:
            circuit = Circuit.id_of(policy.name, job.labels.partition)
            step = step._replace(values={**step.values, "circuit": circuit})
        if job.progress.crashes:
            # Crashes count towards the letter only while the job makes no progress between them.
            return db.fenced(Statement(_FORGIVE, (job.id, job.token)), step)
        # The lock makes a takeover wait for this commit, so the next holder loads every step that was saved.
        lock = " FOR UPDATE" if db.connection.features.has_select_for_update else ""
        return db.fenced(Statement(_HELD + lock, (job.id, job.token)), step)
