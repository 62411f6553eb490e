"""Sentry, OpenTelemetry and django-celery-beat see tracked tasks as they see any other."""

import json
from importlib.util import find_spec

import pytest
from django.conf import settings

from django_celery_resilient.models import Job
from tests.project.journal import read
from tests.support.stack import eventually
from tests.worker import traced_tasks as tasks
from tests.worker.outcomes import job_in, replay

HAS_BEAT = find_spec("django_celery_beat") is not None


@pytest.fixture(scope="module", autouse=True)
def stack(open_shared_stack):
    apps = [*settings.INSTALLED_APPS, *["django_celery_beat"] * HAS_BEAT]
    stack = open_shared_stack(tasks, django={"INSTALLED_APPS": apps})
    stack.start_worker(concurrency=1, env={"SENTRY_DSN": ""})
    return stack


def test_sentry_hears_once_of_a_jobs_own_last_error_and_never_of_a_retry():
    recovers, dies = tasks.flaky.delay("recovers", 2), tasks.flaky.delay("dies", 3)
    job_in("succeeded", task_id=recovers.id), job_in("dead", task_id=dies.id)
    [event] = read("sentry")
    assert (event.type, event.value, event.frames[-1]) == ("ConnectionError", "dies", "flaky")


def test_both_traces_go_on_through_retries_and_a_replay():
    tasks.sends.delay("traced", 3)
    letter = job_in("dead", arguments__contains="traced").letter
    replay(letter)
    job_in("succeeded", pk=letter.job_id)
    [sender] = read("traced sender")
    assert [(run.sentry, run.otel) for run in read("traced")] == [(sender.sentry, sender.otel)] * 4
    spans = read(f"run/{tasks.flaky.name} {sender.otel}")
    assert [(span.state, span.ok) for span in spans] == [("RETRY", True)] * 2 + [
        ("FAILURE", False),
        ("SUCCESS", True),
    ]
    assert "attempt 1 of 3" in spans[0].why


@pytest.mark.skipif(not HAS_BEAT, reason="django-celery-beat does not install beside every Django")
def test_each_tick_of_the_database_scheduler_is_a_job_with_its_own_attempts(stack):
    from django_celery_beat.models import IntervalSchedule, PeriodicTask  # Only this stack installs the app.

    each_second = IntervalSchedule.objects.create(every=1, period="seconds")
    PeriodicTask.objects.create(
        name="tick", task=tasks.flaky.name, args=json.dumps(["tick", 2]), interval=each_second
    )
    scheduler = "django_celery_beat.schedulers:DatabaseScheduler"
    beat = stack.start("-m", "celery", "-A", "tests.project.app", "beat", "--scheduler", scheduler)
    eventually(lambda: len(read("tick")) >= 4, timeout=60)
    beat.kill()
    job = eventually(lambda: Job.objects.filter(state="succeeded", failures=2).latest("created_at"))
    assert job.attempts.last().error_message == "tick"
