"""Claimed jobs that no tracked task can run: unknown, unreadable or no longer tracked."""

from celery_resilient.core import clock
from celery_resilient.core.decision import Cause, Reason
from celery_resilient.core.records import AttemptRecord, Death, ErrorInfo, Finished, Job, NewJob, Outcome
from celery_resilient.core.states import State
from celery_resilient.errors import GaveUp
from celery_resilient.execution import error_text, outcomes
from celery_resilient.ledger import ledger
from celery_resilient.policy import DEFAULTS
from celery_resilient.signals import Event, announce, job_dead

_NOTIFY_AGAIN_AFTER = 60.0
_WHY = {
    Reason.UNREGISTERED: "the worker does not know this task",
    Reason.UNDECODABLE: "the worker cannot read this message",
    Reason.CHORD_BROKEN: "the other members' results are gone: to replay, give them as the first argument",
}


def dead_letter(job: Job, reason: Reason, error: BaseException | ErrorInfo, why: str = "") -> None:
    """Make a dead letter of a job that this process holds."""
    why, info = why or _WHY[reason], error if isinstance(error, ErrorInfo) else error_text.error_info(error)
    record = AttemptRecord(job.progress.failures + 1, Cause.ERROR, why, clock.now(), error=info)
    if job.outcome and job.outcome.state is State.SUCCEEDED:
        # Its body must not run again, and its successors are still owed. So it waits for a worker that has
        # its task.
        ledger().jobs.reschedule(
            job, record._replace(cause=Cause.NOTIFY, until=clock.now() + _NOTIFY_AGAIN_AFTER)
        )
        return
    outcome = Outcome(State.DEAD, outcomes.of_error(GaveUp(), why))
    if job.outcome or ledger().jobs.record_outcome(job, outcome, record, Death(reason)):
        job.outcome = job.outcome or outcome
        ledger().jobs.finish([Finished.of(job, job.outcome.state, DEFAULTS.keep_succeeded, has_steps=True)])
        if job.outcome is outcome:
            announce(job_dead, Event.of(job, reason.value, record))


def store_as_dead_letter(
    new: NewJob, reason: Reason, error: BaseException | ErrorInfo, why: str = ""
) -> None:
    """Store a job that must not run, and make it a dead letter. One that is stored already is left alone."""
    new.job.token = f"letter-{new.job.id}"
    with ledger().storage.transaction():
        ledger().jobs.insert([new._replace(state=State.INLINE)])
        dead_letter(new.job, reason, error, why)


def left_to_celery(job: Job) -> Finished:
    """The end of a job whose task is not tracked, and which plain Celery runs."""
    state = job.outcome.state if job.outcome else State.SUCCEEDED
    return Finished.of(job, state, DEFAULTS.keep_succeeded, has_steps=True)
