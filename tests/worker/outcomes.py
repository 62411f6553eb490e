"""What came of a job, as the ledger and the result backend tell it."""

from celery import current_app

from celery_resilient.core.states import UNFINISHED
from django_celery_resilient.models import DeadLetter, Job
from tests.support.stack import eventually


def job_in(state, **lookups):
    return eventually(lambda: Job.objects.get(state=state, **lookups))


def letter_of(result):
    return job_in("dead", task_id=result.id).letter


def replay(*letters):
    assert DeadLetter.objects.filter(pk__in=[letter.pk for letter in letters]).replay() == len(letters)


def stored(result):
    """Read afresh, because an `AsyncResult` remembers a FAILURE that a replay has since replaced."""
    return current_app.backend.get_task_meta(result.id, cache=False)


def value_of(result, state="SUCCESS"):
    def reached():
        meta = stored(result)
        assert meta["status"] == state, meta
        return meta

    return eventually(reached)["result"]


def all_settled():
    """Wait until no job is left that could still run."""
    eventually(lambda: not Job.objects.filter(state__in=set(UNFINISHED) - {"held"}).exists())
