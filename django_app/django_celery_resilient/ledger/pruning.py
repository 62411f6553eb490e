"""Deleting what has been kept for long enough. An open letter never is."""

from collections.abc import Sequence

from celery_resilient import clock
from celery_resilient.ledger.records import State
from django_celery_resilient import conf, times
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.lanes import BATCH
from django_celery_resilient.ledger.session import Session, marks
from django_celery_resilient.models import Attempt, ChordPart, Circuit, DeadLetter, Job, Step, Tally

CLOSED = (State.SUCCEEDED, State.FAILED, State.DISCARDED, State.CANCELLED)


def prune_due() -> int:
    """Delete one batch of each kind of closed job whose time is up, and count them."""
    pruned = 0
    for state in CLOSED:
        with session() as db, db.atomic():
            due = db.free_rows(Job).filter(state=state, due_at__lte=times.now()).order_by("due_at")
            pruned += delete_jobs(db, [pk.hex for pk in due.values_list("pk", flat=True)[:BATCH]])
    return pruned


def delete_jobs(db: Session, job_ids: Sequence[str]) -> int:
    """Delete jobs that the caller has locked, with all that belongs to them."""
    if job_ids:
        owned = [(model, "job_id") for model in (Attempt, Step, ChordPart, DeadLetter)]
        for model, column in (*owned, (Job, "id")):
            db.execute(
                f'DELETE FROM "{model._meta.db_table}" WHERE "{column}" IN ({marks(job_ids)})', job_ids
            )
    return len(job_ids)


def prune_records() -> None:
    """Delete old counts, and the rows of breakers that have long been closed."""
    with session() as db:
        db.rows(Tally).filter(minute__lt=(clock.now() - conf.KEEP_CLOSED) // 60).delete()
        idle = db.rows(Circuit).filter(
            state=Circuit.State.CLOSED, changed_at__lt=times.now(-conf.KEEP_CLOSED)
        )
        db.rows(Circuit).filter(pk__in=list(idle.values_list("pk", flat=True)[:BATCH]), due_at=None).delete()
