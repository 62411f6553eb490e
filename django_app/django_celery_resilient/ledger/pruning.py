"""Deleting what has been kept for long enough. An open letter never is."""

import time
from collections.abc import Callable, Collection, Sequence

from django.db.models import Q

from celery_resilient.core import clock
from celery_resilient.core.states import CLOSED, State
from django_celery_resilient import conf, times
from django_celery_resilient.ledger import chords, pending_checks, rows, successes
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import BATCH, Session, marks
from django_celery_resilient.models import (
    Action,
    Attempt,
    ChordPart,
    Circuit,
    DeadLetter,
    Duplicates,
    Job,
    JobProgress,
    MinuteStats,
    PendingRevocation,
    ReplayBatch,
    SentAlert,
    Signal,
    Step,
    UniqueKey,
)

_A_TURN = 0.25
_ASK_AGAIN_AFTER = 86400
_FIRST_ATTEMPTS, _LAST_ATTEMPTS, _TRIM_EVERY = 20, 200, 50


def due(*states: State) -> Q:
    return Q(state__in=states, due_at__lte=times.now())


def prune_page(state: State) -> int:
    """Delete one page of the closed jobs whose time is up, and count the page's jobs."""
    with session() as db, db.atomic():
        jobs = db.unlocked_rows(Job).filter(due(state)).order_by("due_at")
        parent_of = dict(jobs.values_list("pk", "parent_id")[:BATCH])
        parents = db.rows(Job).filter(pk__in=set(parent_of.values()) - {None})
        unclosed = set(parents.exclude(state__in=CLOSED).values_list("pk", flat=True))
        # A child is kept until its parent closes.
        kept = {pk for pk, parent in parent_of.items() if parent in unclosed}
        db.rows(Job).filter(pk__in=kept).update(due_at=times.now(_ASK_AGAIN_AFTER))
        return len(kept) + delete_jobs(db, [pk.hex for pk in parent_of if pk not in kept])


def trim_history(db: Session, job_id: str, sequence: int) -> None:
    """Keep only the first and the last attempts of a job that is requeued or snoozed without end."""
    if sequence % _TRIM_EVERY == 0 and sequence > _FIRST_ATTEMPTS + _LAST_ATTEMPTS:
        middle = (_FIRST_ATTEMPTS + 1, sequence - _LAST_ATTEMPTS)
        db.execute(
            'DELETE FROM "resilient_attempt" WHERE "job_id" = %s AND "sequence" BETWEEN %s AND %s',
            (job_id, *middle),
        )


def prune_audit_page() -> int:
    with session() as db:
        old = db.rows(Action).filter(created_at__lte=times.now(-conf.KEEP_AUDIT)).order_by("created_at")
        return db.rows(Action).filter(pk__in=list(old.values_list("pk", flat=True)[:BATCH])).delete()[0]


def for_a_turn(page: Callable[[], int]) -> None:
    """Work at a backlog page after page, but leave the thread in time for its other duties."""
    leave_at = time.monotonic() + _A_TURN
    while page() == BATCH and time.monotonic() < leave_at:
        pass


def delete_jobs(db: Session, job_ids: Sequence[str]) -> int:
    """Delete jobs that the caller has locked, with all that belongs to them."""
    if job_ids:
        # A worker deletes their sets of children, once it has cancelled any child that is left.
        db.execute(f"{pending_checks.OF_THOSE_WITH_CHILDREN.sql} IN ({marks(job_ids)})", job_ids)
        unique_keys = rows.unique_keys(db.rows(Job).filter(pk__in=job_ids))
        successes.keep_times_of(db, job_ids)
        owned = [
            (model, "job_id")
            for model in (
                Attempt,
                Step,
                Signal,
                DeadLetter,
                PendingRevocation,
                Duplicates,
                JobProgress,
            )
        ]
        db.rows(ChordPart).filter(job_id__in=job_ids, recorded=False).delete()
        for model, column in (*owned, (Job, "id")):
            db.execute(
                f'DELETE FROM "{model._meta.db_table}" WHERE "{column}" IN ({marks(job_ids)})', job_ids
            )
        _delete_unused_keys(db, unique_keys)
    return len(job_ids)


def _delete_unused_keys(db: Session, key_ids: Collection[str]) -> None:
    locked = db.rows(UniqueKey).select_for_update().filter(pk__in=key_ids).order_by("pk")
    if keys := {pk: set(jobs) for pk, *jobs in locked.values_list("pk", "started", "waiting")}:
        jobs = db.rows(Job).filter(pk__in=[job for named in keys.values() for job in named if job])
        kept = set(jobs.values_list("pk", flat=True))
        db.rows(UniqueKey).filter(pk__in=[pk for pk in keys if not keys[pk] & kept]).delete()


def prune_records() -> None:
    """Delete old counts, batches and notices, and the rows of breakers that have long been closed."""
    long_ago = times.now(-conf.KEEP_CLOSED)
    with session() as db:
        chords.prune(db)
        successes.prune(db)
        db.rows(MinuteStats).filter(minute__lt=(clock.now() - conf.KEEP_CLOSED) // 60).delete()
        db.rows(ReplayBatch).filter(finished_at__lt=long_ago).delete()
        db.rows(SentAlert).filter(noted_at__lt=long_ago, due_at=None).delete()
        idle = db.rows(Circuit).filter(state=Circuit.State.CLOSED, changed_at__lt=long_ago, due_at=None)
        idle.filter(pk__in=list(idle.values_list("pk", flat=True)[:BATCH])).delete()
