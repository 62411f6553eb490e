"""Messages that no tracked task will run. They still leave their mark in the ledger."""

from celery_resilient.core import clock
from celery_resilient.core.decision import Cause, Reason
from celery_resilient.core.records import AttemptRecord, Death, ErrorInfo, Finished, Job, State
from celery_resilient.errors import GaveUp
from celery_resilient.ledger import ledger
from celery_resilient.policy import DEFAULTS
from celery_resilient.signals import Event, announce, job_dead
from celery_resilient.worker import outcomes
from celery_resilient.worker.delivery import Delivery

_WHY = {
    Reason.UNREGISTERED: "the worker does not know this task",
    Reason.UNDECODABLE: "the worker cannot read this message",
    Reason.CHORD_BROKEN: "the other members' results are gone: to replay, give them as the first argument",
}


def bury(delivery: Delivery, job: Job, reason: Reason, failure: ErrorInfo, why: str = "") -> bool:
    """Make the message a dead letter. False if it is a duplicate."""
    claimed = ledger().intake.claim(delivery.ticket, job, delivery.message)
    if claimed is None:
        return False
    why = why or _WHY[reason]
    entry = AttemptRecord(claimed.progress.failures + 1, Cause.ERROR, why, clock.now(), failure=failure)
    ledger().jobs.bury(claimed, entry, Death(reason, outcomes.of_error(GaveUp(), why)))
    ledger().jobs.finish([Finished(claimed.id, claimed.token, State.DEAD, 0)])
    announce(job_dead, Event.of(claimed, reason.value, entry))
    return True


def hand_over(delivery: Delivery, job: Job) -> bool:
    """Close the job of a task that is not tracked, for plain Celery to run. False if it is a duplicate."""
    claimed = ledger().intake.claim(delivery.ticket, job, delivery.message)
    if claimed is None:
        return False
    finished = Finished.of(claimed, State.SUCCEEDED, DEFAULTS.keep_succeeded, has_steps=True)
    ledger().jobs.finish([finished])
    return True
