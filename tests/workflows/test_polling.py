"""A poll's timeout, and early wake-ups."""

import pytest

from celery_resilient import StepFailed, step
from django_celery_resilient.models import Job
from django_celery_resilient.operations import jobs
from tests.steps.scripted import Service
from tests.workflows.tasks import DAY, double, ran


def reason_of(poll):
    try:
        return poll()
    except StepFailed as failed:
        return failed.reason


def test_the_last_check_is_made_as_the_timeout_ends(resilient, start):
    ready = Service(False)
    result = start(lambda: reason_of(lambda: step.poll("ready", ready, interval=40, timeout=100)))
    resilient.drain()
    assert (result.get(), ready.calls, resilient.job().waits) == ("timeout", 4, [40, 40, 20])


def test_early_wake_ups_spend_no_attempt_and_keep_the_schedule(resilient, start):
    ready = Service(False)
    result = start(lambda: reason_of(lambda: step.poll("ready", ready, interval=DAY, max_attempts=3)))
    for _ in range(5):
        resilient.advance(1)
        jobs.run_now(Job.objects.all())
    resilient.drain()
    assert (result.get(), ready.calls, resilient.elapsed.total_seconds()) == (
        "exhausted",
        8,
        pytest.approx(2 * DAY),
    )


def test_three_days_of_polling_take_few_runs_and_pass_no_other_job_by(resilient, start):
    checks, runs = [], []

    def body():
        runs.append(None)
        return reason_of(lambda: step.poll("ready", lambda: checks.append(len(ran)), timeout=3 * DAY))

    result = start(body)
    double.apply_async([1], countdown=DAY + 30)
    resilient.advance(2 * DAY)
    assert len(checks) == pytest.approx(2 * 1440 + 1, abs=1)
    resilient.drain()
    assert (result.get(), len(checks), checks.index(1)) == ("timeout", 3 * 1440 + 1, 1441)
    assert len(runs) < 110
