"""Cancelling jobs: at once where there is nothing to undo, and otherwise by asking the job to stop."""

from django.db.models import Q, QuerySet

from celery_resilient.core import records
from celery_resilient.core.decision import INTERRUPTIONS, Cause
from celery_resilient.core.states import EXECUTING, PENDING
from celery_resilient.core.workflows import CHILD_STEPS, Cancellation
from django_celery_resilient import times
from django_celery_resilient.ledger import pending_checks, transitions
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.models import Job, Step

_FLAGS = 'SELECT "revoked", "cancel_requested_at" FROM "resilient_job" WHERE "id" = %s AND "token" = %s'


def cancellable(*, force: bool) -> Q:
    """A job that was asked to stop may still be cancelled by force."""
    unrevoked = Q(state__in=PENDING) | Q(state__in=EXECUTING, revoked=False)
    return unrevoked if force else unrevoked & Q(cancel_requested_at=None)


def cancel(jobs: QuerySet[Job], *, force: bool) -> int:
    """Cancel the jobs, which the caller has locked, and count them."""
    pending, executing = jobs.filter(state__in=PENDING), jobs.filter(state__in=EXECUTING)
    if force:
        return executing.update(revoked=True) + transitions.cancel(pending)
    steps = Step.objects.using(jobs.db).filter(job_id__in=list(pending.values_list("pk", flat=True)))
    begun = steps.filter(~Q(status=Step.Status.OPEN) | Q(kind__in=CHILD_STEPS)).order_by()
    has_history = Q(pk__in=set(begun.values_list("job_id", flat=True).distinct()))
    woken = list(pending.filter(has_history | Q(waiting_for__in=INTERRUPTIONS)).values_list("pk", flat=True))
    asked = jobs.filter(Q(pk__in=woken) | Q(state__in=EXECUTING))
    count = asked.update(cancel_requested_at=times.now())
    pending_checks.ask_for_families(asked)
    transitions.make_due(asked.exclude(waiting_for=Cause.CHILDREN))  # A parent wakes after its children.
    return count + transitions.cancel(pending.exclude(pk__in=woken))


def of(job: records.Job) -> Cancellation:
    with session() as db:
        for revoked, requested_at in db.execute_often(_FLAGS, (job.id, job.token)).fetchall():
            if not revoked:
                return Cancellation.REQUESTED if requested_at else Cancellation.NONE
        transitions.cancel_if_revoked(db, job)
    return Cancellation.FENCED


def preceded_last_step(job: records.Job) -> bool:
    with session() as db:
        requested_at = db.rows(Job).filter(pk=job.id).values("cancel_requested_at")
        return db.rows(Step).filter(job_id=job.id, updated_at__gte=requested_at).exists()


def end(job: records.Job, *, compensated: bool) -> None:
    with session() as db, db.atomic():
        held = db.rows(Job).select_for_update().filter(pk=job.id, token=job.token)
        transitions.cancel(held, reopen_letters=not compensated)
