"""What the tests of crashes, outages and timeouts share."""

from unittest import mock

from celery_resilient.sending import delay
from django_celery_resilient.models import Job
from tests.project.journal import read
from tests.support.stack import eventually

LEASE = 3
SHORT_LEASE = {"CELERY_RESILIENT_LEASE": LEASE}

QUORUM = {"task_default_queue_type": "quorum", "task_create_missing_queue_type": "quorum"}
QUORUM |= {"broker_transport_options": {"confirm_publish": True}}


def job_of(result, state, timeout=60):
    return eventually(lambda: Job.objects.get(task_id=result.id, state=state), timeout)


def started(name, times=1):
    """Wait until the journal has that many records of the name, and return them."""
    eventually(lambda: len(read(name)) >= times, timeout=60)
    return read(name)


def causes(job):
    return [attempt.cause for attempt in job.attempts.all()]


def stored(*results):
    """Wait until the ledger has the jobs."""
    eventually(
        lambda: Job.objects.filter(task_id__in=[result.id for result in results]).count() == len(results)
    )


def whole_messages():
    """Have `delay` publish its message, as a producer does that cannot reach the ledger."""
    return mock.patch.object(delay, "goes_to_ledger", return_value=False)


def assert_no_fault_in(*workers):
    for worker in workers:
        for sign in ("background thread", "could not be run", "lost track", "Couldn't ack"):
            assert sign not in worker.log
