"""Jobs that their caller publishes, or runs, itself."""

from django.db.models import F

from celery_resilient.core import clock, records
from celery_resilient.core.identity import Stamp
from celery_resilient.core.records import Finished, Parcel, State
from django_celery_resilient import conf, times
from django_celery_resilient.ledger import intake, jobs
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import Statement
from django_celery_resilient.models import Job

_QUEUE = """UPDATE "resilient_job" SET "state" = 'queued', "deliveries" = 1, "due_at" = %s
    WHERE "id" = %s AND "generation" = %s AND "state" = 'waiting' AND "due_at" <= %s"""


def take(stamp: Stamp) -> bool:
    with session() as db:
        now = clock.now()
        return db.fenced(Statement(_QUEUE, (db.time(now + conf.lease()), *stamp[:2], db.time(now))))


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


def note_finished(job: records.Job, finished: Finished) -> None:
    with session() as db:
        ended = {
            "state": finished.state,
            "due_at": db.time(clock.now() + finished.keep),
            "arguments": "",
            "stamps": None,
        }
        db.insert_new(Job, [intake.row(db, job) | ended])
