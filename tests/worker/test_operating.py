"""Workers without a database, a worker that does nothing, and `celery purge`."""

import pytest
from django.conf import settings

from django_celery_resilient import health
from django_celery_resilient.models import Job
from tests.project import journal
from tests.support.servers import Redis
from tests.support.servers.base import free_port
from tests.support.stack import eventually
from tests.worker import routed_tasks as tasks


@pytest.fixture(scope="module")
def stack(open_shared_stack):
    stack = open_shared_stack(tasks, django={"CELERY_RESILIENT_LEASE": 2})
    stack.start_worker("-Q", "celery", pool="solo")
    return stack


def succeeds(result):
    eventually(lambda: Job.objects.get(task_id=result.id).state == "succeeded")


@pytest.mark.parametrize("lacking", ["app", "database"])
def test_a_worker_for_untracked_tasks_needs_no_database_and_passes_tracked_messages_on(stack, lacking):
    apps = [app for app in settings.INSTALLED_APPS if app != "django_celery_resilient"]
    changes = {"DATABASES": {}} | ({"INSTALLED_APPS": apps} if lacking == "app" else {})
    worker = stack.start_worker("-Q", "plain", pool="solo", env=stack.environment_with(**changes))
    tasks.plain.apply_async((f"plain {lacking}", f"sent {lacking}"), queue="plain")
    succeeds(tasks.tracked.apply_async((f"stray {lacking}",), queue="plain", compression="zlib"))
    eventually(lambda: journal.read(f"sent {lacking}"))
    worker.stop()
    assert [each.pid == worker.pid for each in journal.read(f"plain {lacking}")] == [True]
    assert [each.pid == worker.pid for each in journal.read(f"stray {lacking}")] == [False]


def test_such_a_worker_does_not_wait_for_a_database_that_it_cannot_reach(stack):
    away = {"default": stack.config["django"]["DATABASES"]["default"] | {"PORT": free_port()}}
    worker = stack.start_worker("-Q", "plain", pool="solo", env=stack.environment_with(DATABASES=away))
    stray = tasks.tracked.apply_async(("stray, database away",), queue="plain")
    tasks.plain.apply_async(("plain, database away",), queue="plain")
    eventually(lambda: journal.read("plain, database away"))
    worker.stop()
    successor = stack.start_worker("-Q", "plain", pool="solo")
    succeeds(stray)
    successor.stop()
    assert len(journal.read("stray, database away")) == 1


def test_an_unsupported_database_is_refused(stack):
    other = {"default": {"ENGINE": "tests.support.other_database", "NAME": str(stack.folder / "other")}}
    worker = stack.start_worker(wait=False, env=stack.environment_with(DATABASES=other))
    assert worker.process.wait(60) != 0
    assert "cannot start: The ledger needs PostgreSQL" in worker.log


def test_celery_purge_cancels_the_queued_jobs_and_names_those_that_will_still_run(stack):
    queued = tasks.resilient.apply_async(("purged",), queue="unserved")
    timer = tasks.resilient.apply_async(("timer",), queue="unserved", countdown=3600)
    purge = stack.start("-m", "celery", "-A", "tests.project.app", "purge", "-f", "-Q", "unserved")
    assert purge.process.wait(60) == 0
    assert "cancelled in the ledger: 1. Retries, timers and held jobs that will still run: 1." in purge.log
    assert [Job.objects.get(task_id=each.id).state for each in (queued, timer)] == ["cancelled", "waiting"]


def test_health_names_a_worker_that_is_alive_and_starts_no_due_job(open_stack):
    def failing():
        return {each.check: each.summary for each in health.examine(health.Limits(stalled=2)) if not each.ok}

    with Redis() as redis:
        stack = open_stack(tasks, broker=redis.url, django={"CELERY_RESILIENT_LEASE": 2})
        worker = stack.start_worker("-Q", "celery")
        redis.kill()  # A worker claims nothing while it has no broker.
        eventually(lambda: "Connection to broker lost" in worker.log)
        stuck = tasks.resilient.delay("stalled")
        eventually(lambda: worker.name in failing()["stalled"])
        redis.start()
        succeeds(stuck)
        eventually(lambda: not failing())
