"""Checkpoints of jobs' steps."""

import time
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

from django.db import connections

from celery_resilient.core import encryption, records
from celery_resilient.core.checkpoints import Checkpoint, StepStatus
from celery_resilient.core.workflows import Cancellation
from celery_resilient.policy import Policy
from django_celery_resilient import times
from django_celery_resilient.ledger import connection, rows
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import Row, Session, Statement, as_json
from django_celery_resilient.ledger.shared_commits import SharedCommit
from django_celery_resilient.models import Circuit, Step

_HELD = 'SELECT 1 FROM "resilient_job" WHERE "id" = %s AND "token" = %s'
_FORGIVE = 'UPDATE "resilient_job" SET "crashes" = 0 WHERE "id" = %s AND "token" = %s'
_SAVE_ALL = """WITH held AS (
        SELECT step.*, job.is_cancelled FROM json_to_recordset(%s::json) AS step ({typed}, "token" text),
        LATERAL (
            SELECT "revoked" OR "cancel_requested_at" IS NOT NULL AS is_cancelled FROM "resilient_job"
            WHERE "id" = step."job_id" AND "token" = step."token" FOR UPDATE
        ) AS job
    ), saved AS (
        INSERT INTO "resilient_step" ({columns}) SELECT {columns} FROM held
        ON CONFLICT ("job_id", "slot") DO UPDATE SET {changes}
    ) SELECT "token", is_cancelled FROM held"""


class _Save(NamedTuple):
    job: records.Job
    checkpoint: Checkpoint
    circuit: str | None
    """The breaker for which its success counts."""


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
    circuit = Circuit.id_of(policy.name, job.labels.partition) if policy and policy.breaker else None
    if job.progress.crashes or not connection.is_own_postgresql():
        return _save_alone(_Save(job, checkpoint, circuit))
    found = _save_together(_Save(job, checkpoint, circuit))
    if found is Cancellation.NONE:
        job.seen_uncancelled_at = time.monotonic()
    return found is not Cancellation.FENCED


def _save_alone(save: _Save) -> bool:
    job = save.job
    with session() as db:
        if job.progress.crashes:
            # Crashes count towards the letter only while the job makes no progress between them.
            return db.fenced(Statement(_FORGIVE, (job.id, job.token)), _row(db, save))
        # The lock makes a takeover wait for this commit, so the next holder loads every step that was saved.
        lock = " FOR UPDATE" if db.connection.features.has_select_for_update else ""
        return db.fenced(Statement(_HELD + lock, (job.id, job.token)), _row(db, save))


@SharedCommit
def _save_together(saves: Sequence[_Save]) -> list[Cancellation]:
    """Save the steps of several jobs in one statement, which also says whether each has been cancelled."""
    with session() as db:
        in_lock_order = sorted(saves, key=lambda save: save.job.id)
        steps = [{**_row(db, save).values, "token": save.job.token} for save in in_lock_order]
        held = dict(db.execute_often(_save_all(tuple(steps[0])[:-1]), [as_json(steps)]).fetchall())
    found = {None: Cancellation.FENCED, True: Cancellation.REQUESTED, False: Cancellation.NONE}
    return [found[held.get(save.job.token)] for save in saves]


def _row(db: Session, save: _Save) -> Row:
    step = rows.step(db, save.job, save.checkpoint)
    return step._replace(values={**step.values, "circuit": save.circuit})


@cache
def _save_all(columns: tuple[str, ...]) -> str:
    database = connections[connection.write_alias()]
    types = {field.column: field.db_type(database) for field in Step._meta.concrete_fields}
    return _SAVE_ALL.format(
        columns=", ".join(f'"{name}"' for name in columns),
        typed=", ".join(f'"{name}" {types[name]}' for name in columns),
        changes=", ".join(f'"{name}" = EXCLUDED."{name}"' for name in columns),
    )
