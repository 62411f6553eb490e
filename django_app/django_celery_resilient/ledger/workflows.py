"""Holding a job that waits for a signal or for its children, and waking it.

Whoever sends a signal or ends a child only leaves a `PendingCheck`. Both the hold and the answer to a check
look at the job under its row lock, so whichever comes second sees what the other did, and no wake-up is lost.
"""

from uuid import UUID

from celery_resilient.core import records
from celery_resilient.core.checkpoints import Checkpoint
from celery_resilient.core.decision import Cause
from celery_resilient.core.records import AttemptRecord
from celery_resilient.core.states import CLOSED, State
from django_celery_resilient import times
from django_celery_resilient.ledger import children, fanouts, pending_checks, rows, signals, transitions
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import BATCH, Session
from django_celery_resilient.models import Fanout, Job, PendingCheck

NEXT_DUE = 'SELECT MIN("due_at") FROM "resilient_pending_check"'

_JOBS_A_ROUND = 100
_LOOK_AGAIN_AFTER = 0.05
_STEERED = (Fanout.Status.OPEN, Fanout.Status.CANCELLING, Fanout.Status.ABANDONED)


def hold(job: records.Job, record: AttemptRecord, checkpoint: Checkpoint, gate: str) -> bool:
    with session() as db, db.atomic():
        if held := transitions.hold(db, job, record, gate, record.until, rows.step(db, job, checkpoint)):
            attend(db, UUID(job.id))
        return held


def note_failure(parent_id: str) -> None:
    with session() as db, db.atomic():
        list(db.rows(Job).select_for_update().filter(pk=parent_id).values_list("pk"))
        attend(db, UUID(parent_id))


def attend_due() -> bool:
    """Answer the oldest checks, and say whether that moved any job."""
    with session() as db:
        due = db.rows(PendingCheck).filter(due_at__lte=times.now()).order_by("due_at")
        job_ids = list(dict.fromkeys(due.values_list("job_id", flat=True)[:BATCH]))
        moved = [_answer(db, job_id) for job_id in job_ids[:_JOBS_A_ROUND]]
    return any(moved) or len(job_ids) > _JOBS_A_ROUND


def attend(db: Session, job_id: UUID) -> bool:
    """Steer the children of a locked job, and wake it if its wait is over. Say whether any job moved."""
    job, own = db.rows(Job).filter(pk=job_id), db.rows(Fanout).filter(job_id=job_id)
    found = job.values_list("state", "waiting_for", "gate", "cancel_requested_at")
    state, waiting_for, gate, cancel_requested_at = next(iter(found), (None, None, None, None))
    if state is None or state in CLOSED:
        own.filter(status__in=children.IN_USE).update(status=Fanout.Status.ABANDONED)
    steered = [
        (fanout.gate, fanouts.steer(db, fanout, parent_is_cancelled=bool(cancel_requested_at)))
        for fanout in own.filter(status__in=_STEERED)
    ]
    if any(each.needs_another_look for _, each in steered):
        pending_checks.ask(db.alias, [job_id], _LOOK_AGAIN_AFTER)
    elif state is None:
        own.delete()
    is_over = state == State.HELD and (
        signals.pending(db, job_id.hex, str(gate)).exists()
        if waiting_for == Cause.SIGNAL
        else any(each.has_ended for its_gate, each in steered if its_gate == gate)
    )
    if is_over:
        transitions.make_due(job)
    return is_over or any(each.has_moved_jobs for _, each in steered)


def _answer(db: Session, job_id: UUID) -> bool:
    with db.atomic():
        job = db.rows(Job).filter(pk=job_id)
        is_free = list(db.unlocked(job).values_list("pk")) or not job.exists()
        # Only the checks that are read here are deleted, before the look that answers them.
        asked = db.unlocked_rows(PendingCheck).filter(job_id=job_id).values_list("pk", flat=True)
        if not (taken := list(asked[:BATCH])):
            return False
        db.rows(PendingCheck).filter(pk__in=taken).delete()
        if is_free:
            return attend(db, job_id)
        pending_checks.ask(db.alias, [job_id], _LOOK_AGAIN_AFTER)
    return False
