from celery_resilient.core import clock
from celery_resilient.core.decision import Cause
from celery_resilient.core.identity import Stamp, new_id
from celery_resilient.core.message import Message
from celery_resilient.core.states import State
from celery_resilient.core.records import AttemptRecord, Finished, Job, Labels, Parcel, Ticket
from celery_resilient.ledger import ledger
from django_celery_resilient import models

APP = "shop"
MESSAGE = Message(
    {"id": "7", "task": "ship"}, {"priority": 3}, b"[[7], {}, {}]\0\xff", "x", "binary", "celery"
)


class Clock:
    def __init__(self):
        self.now = 1_900_000_000.0

    def __call__(self):
        return self.now


def draft(job_id=None, **labels):
    job_id = job_id or new_id()
    return Job(job_id, Labels(APP, "7", "ship", "celery", "erp")._replace(**labels), job_id)


def claim(stamp=None, *, worker="w1", token=None, may_repeat=False, **labels):
    stamp = stamp or Stamp(new_id())
    job = draft(stamp.job_id, **labels)
    job.token = token or new_id()
    return ledger().intake.claim(Ticket(stamp, job.token, worker, may_repeat), job, MESSAGE)


def park(count=1, after=0, **labels):
    jobs = [draft(**labels) for _ in range(count)]
    ledger().intake.park([Parcel(job, MESSAGE, clock.now() + after, Cause.ETA) for job in jobs])
    return jobs


def entry(after=None, cause=Cause.ERROR):
    return AttemptRecord(1, cause, "because", clock.now(), None if after is None else clock.now() + after)


def succeed(job, keep=60):
    ledger().jobs.finish([Finished.of(job, State.SUCCEEDED, keep, has_steps=True)])


def dispatch(app=APP):
    """One round of a worker: do the duties that are due, and return the jobs that go out."""
    timers = ledger().timers
    ledger().controls.refresh(timers.agenda(app).revision)
    for duty, due_at in timers.agenda(app).duties.items():
        if due_at <= clock.now() and duty != "untold":
            timers.attend(duty)
    due = [lane for lane, due_at in timers.agenda(app).lanes.items() if due_at <= clock.now()]
    return [outgoing for lane in due for outgoing in timers.take(lane)]


def row(job):
    return models.Job.objects.get(pk=job.id)
