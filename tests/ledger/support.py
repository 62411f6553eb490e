import math

from celery_resilient.core import clock
from celery_resilient.core.decision import Cause, Reason
from celery_resilient.core.identity import new_id
from celery_resilient.core.lanes import ANNOUNCE_REVOCATIONS, Lane
from celery_resilient.core.message import Message
from celery_resilient.core.records import (
    AttemptRecord,
    Death,
    Finished,
    Interruption,
    Job,
    Labels,
    NewJob,
    Outcome,
)
from celery_resilient.core.states import State
from celery_resilient.ledger import ledger
from celery_resilient.policy import resolve
from celery_resilient.worker.claimer import Claimer, FleetView
from django_celery_resilient import models
from django_celery_resilient.ledger import connection, transitions

APP = "shop"
MESSAGE = Message(
    {"id": "7", "task": "ship"}, {"priority": 3}, b"[[7], {}, {}]\0\xff", "x", "binary", "celery"
)
CRASH = Interruption(Cause.CRASH, "its worker died")


class Clock:
    def __init__(self):
        self.now = 1_900_000_000.0

    def __call__(self):
        return self.now


class Worker:
    """The abilities of a worker that has every task. "ship" has the policy given."""

    follows_policy = True

    def __init__(self, app=APP, policy=None):
        self.app_name, self._policy = app, policy or resolve("erp")

    def queues(self):
        return ("celery", "one", "two")

    def has_task(self, _name):
        return True

    def task(self, _name):
        return self

    def policy_of(self, task_name):
        return self._policy if task_name == "ship" else resolve(task_name)

    def rank(self, _lane):
        return 0, 0

    def allowance(self, _task_name):
        return math.inf

    def claimer(self):
        claimer = Claimer("w1", self, FleetView())
        claimer.poll()
        return claimer


def draft(job_id=None, **labels):
    job_id = job_id or new_id()
    return Job(job_id, Labels(APP, "7", "ship", "celery", "erp")._replace(**labels), job_id)


def store(count=1, after=None, **labels):
    """New jobs, which are queued unless they are due `after` some seconds."""
    jobs, state = [draft(**labels) for _ in range(count)], State.QUEUED if after is None else State.WAITING
    ledger().jobs.insert([NewJob(job, MESSAGE.pack(), state, clock.now() + (after or 0)) for job in jobs])
    return jobs


def lane_of(job, state):
    labels = job.labels
    return Lane(state, labels.lane, labels.app, labels.queue, labels.task_name, 0, False, labels.policy)


def claim(job=None, **labels):
    """Claim a given job that is due, or else a new one, past any gate. None if it is not to be had."""
    job = job or store(**labels)[0]
    state = State(row(job).state)
    if state not in (State.QUEUED, State.WAITING, State.UNNOTIFIED):
        return None
    with connection.session() as db:
        claims = transitions.claim_chosen(db, lane_of(job, state), "w1", [job.id])
    return claims[0].job if claims else None


def entry(after=None, cause=Cause.ERROR):
    return AttemptRecord(1, cause, "because", clock.now(), None if after is None else clock.now() + after)


def succeed(job, keep=60, **more):
    ledger().jobs.finish([Finished.of(job, State.SUCCEEDED, keep, has_steps=True, **more)])


def record_death(job, record=None, reason=Reason.PERMANENT):
    return ledger().jobs.record_outcome(job, Outcome(State.DEAD, b"{}"), record or entry(), Death(reason))


def kill(job, reason=Reason.PERMANENT):
    record_death(job, reason=reason)
    ledger().jobs.finish([Finished.of(job, State.DEAD, 0, has_steps=True)])


def crash(job):
    return ledger().jobs.rescue(job.id, job.token, CRASH)


def dispatch(app=APP, policy=None):
    """One round of a worker: do the duties that are due, and return the claims of all the jobs that are."""
    agenda = ledger().maintenance.agenda()
    ledger().controls.refresh(agenda.revision)
    for duty, due_at in agenda.duties.items():
        if due_at <= clock.now() and duty != ANNOUNCE_REVOCATIONS:
            ledger().maintenance.perform(duty)
    claimer, claims = Worker(app, policy).claimer(), []
    while claimer.next_due() <= clock.now():
        claims += claimer.claim(20)
    return claims


def ids(claims):
    return [each.job.id for each in claims]


def row(job):
    return models.Job.objects.get(pk=job.id)
