"""Workers that differ: in their release, as in a rolling deploy, or in their Celery app."""

from datetime import UTC, datetime, timedelta

import pytest
from celery import Celery

from django_celery_resilient.models import DeadLetter, Job
from tests.project.journal import read
from tests.support.stack import eventually
from tests.worker import identity_tasks as tasks
from tests.worker.outcomes import job_in, letter_of, value_of


@pytest.fixture(scope="module", autouse=True)
def stack(open_shared_stack):
    stack = open_shared_stack(tasks, backend="django-db")
    stack.start_worker(concurrency=1)
    return stack


def test_two_apps_on_one_database_keep_to_their_own_jobs(stack, redis):
    broker = redis.fresh_url()
    command = ("-m", "celery", "-A", "tests.worker.second_app", "worker", "-n", "second@test", "-c", "1")
    worker = stack.start(*command, "--without-mingle", env={"SECOND_BROKER": broker})
    with Celery("second", broker=broker, set_as_current=False) as second:
        for app in (stack.app, second):
            app.send_task(tasks.visit.name, [app.main, 1], task_id="one id", countdown=3600)
            job_in("waiting", app=app.main)
    stack.app.control.revoke("one id")
    job_in("cancelled", app="project")
    Job.objects.filter(state="waiting").update(due_at=datetime.now(UTC))
    job_in("succeeded", app="second")
    assert ([run.worker for run in read("second")], read("project")) == (["second@test"] * 2, [])
    # A queue that only the other app serves is that app's to run.
    with Celery("second", broker=broker, set_as_current=False) as second:
        assert second.control.add_consumer("theirs", reply=True, limit=1, timeout=30)
    assert job_in("succeeded", task_id=tasks.visit.apply_async(["theirs"], queue="theirs").id).app == "second"
    worker.kill()


def test_an_unregistered_job_runs_by_itself_once_a_worker_knows_its_task(stack):
    send, now = stack.app.send_task, datetime.now(UTC)
    tracked, plain, old = (
        send("new.tracked", ["tracked"]),
        send("new.plain", ["plain"]),
        send("new.tracked", ["old"]),
    )
    expired = send("new.tracked", ["expired"], expires=now)
    later = send("new.tracked", ["later"], countdown=3600)
    assert {letter_of(result).reason for result in (tracked, plain, old, expired)} == {"unregistered"}
    long_ago = now - timedelta(minutes=61)
    DeadLetter.objects.filter(task_id=old.id).update(created_at=long_ago, died_at=long_ago)

    stack.processes[0].stop()
    stack.start_worker("--include", "tests.worker.released_tasks", concurrency=1)

    assert (value_of(tracked), value_of(plain)) == ("tracked", "plain")
    eventually(lambda: DeadLetter.objects.filter(status="resolved").count() == 2)
    assert {letter_of(old).status, letter_of(expired).status} == {"open"}
    job = Job.objects.get(task_id=tracked.id)
    assert (job.policy, job.key) == ("new", "key tracked")
    assert (job_in("waiting", task_id=later.id).due_at - now).seconds >= 3600
    assert not read("later")
