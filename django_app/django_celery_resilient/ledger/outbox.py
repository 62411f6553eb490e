"""Jobs that their caller publishes, or runs, itself."""

from django.db.models import F

from celery_resilient.ledger.records import Finished, Outgoing, Parcel, State
from django_celery_resilient import times
from django_celery_resilient.ledger import dispatch, intake, jobs
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.models import Job


def take(job_id: str) -> list[Outgoing]:
    with session() as db, db.atomic():
        # Writing first takes the lock on SQLite too, where a read that turns into a write does not wait.
        due = db.rows(Job).filter(pk=job_id, state=State.WAITING, due_at__lte=times.now())
        if not due.update(state=State.QUEUED):
            return []
        return dispatch.queue(db, [(Job._meta.pk.to_python(job_id), 0)])


def hold(parcel: Parcel) -> int:
    with session() as db, db.atomic():
        intake.park([parcel])
        # Generation 1 is the row just made. A later one outdates a message that the timer has sent.
        row = db.rows(Job).filter(pk=parcel.job.id)
        ours = row.filter(token=parcel.job.token) | row.filter(generation=1)
        renewed = {"state": State.WAITING, "due_at": times.moment(parcel.due_at), "deliveries": 0}
        held = ours.update(token=parcel.job.token, generation=F("generation") + 1, **renewed)
        return held and row.values_list("generation", flat=True).get()


def close(finished: Finished) -> None:
    with session() as db, db.atomic():
        db.rows(Job).filter(pk=finished.job_id, token=finished.token).update(lane=None, waiting_for=None)
        jobs.finish([finished])
