"""`now`, `at` and `delay_on_commit` with a real database, broker and worker."""

import os
import signal
from contextlib import closing, contextmanager
from datetime import timedelta
from unittest import mock

import pytest
from django.contrib.auth.models import Group
from django.db import connection, transaction
from django.http import JsonResponse
from django.test import Client
from django.urls import path
from django.utils import timezone

from celery_resilient.execution import inline
from django_celery_resilient.models import Job
from tests.project.journal import read
from tests.support.servers import Redis
from tests.support.stack import eventually
from tests.worker import step_tasks as tasks

DIES_AFTER_ITS_COMMIT = """
import os, django
django.setup()
from django.db import transaction
from tests.project.app import app
from tests.worker.step_tasks import notes
with transaction.atomic():
    transaction.on_commit(lambda: os.kill(os.getpid(), 9))
    notes.delay_on_commit("orphan")
"""


@pytest.fixture(scope="module")
def broker():
    with Redis() as server:
        yield server


@pytest.fixture(scope="module", autouse=True)
def stack(broker, open_shared_stack):
    django = {"ROOT_URLCONF": __name__, "ALLOWED_HOSTS": ["testserver"]}
    stack = open_shared_stack(tasks, broker=broker.fresh_url(), backend="django-db", django=django)
    yield stack
    stack.kill_all()


@pytest.fixture
def worker(stack):
    return next((each for each in stack.processes if each.alive), None) or stack.start_worker()


def job_of(task_id, state):
    return eventually(lambda: Job.objects.get(task_id=task_id, state=state))


def in_the_broker(stack):
    with stack.app.connection_for_write() as broker:
        return broker.default_channel.client.llen("celery")


def test_the_caller_sends_a_wake_up_after_its_commit(stack):
    stack.kill_all()
    before = in_the_broker(stack)
    with transaction.atomic():
        tasks.notes.delay_on_commit("posted")
        assert in_the_broker(stack) == before
    eventually(lambda: in_the_broker(stack) == before + 1)


def test_the_caller_sends_a_wake_up_for_a_job_that_is_due_before_a_worker_would_look(stack):
    stack.kill_all()
    before, when = in_the_broker(stack), timezone.now() + timedelta(seconds=0.4)
    tasks.notes.at(when, "soon")
    eventually(lambda: in_the_broker(stack) == before + 1)


def test_a_job_at_a_time_runs_once_and_never_early(worker):
    times = {f"at {wait}": timezone.now() + timedelta(seconds=wait) for wait in (0.1, 0.3, 0.5, 1.5)}
    for result in [tasks.notes.at(when, name) for name, when in times.items()]:
        job_of(result.id, "succeeded")
    for name, when in times.items():
        [run] = read(name)
        assert run.time >= when.timestamp()


def test_a_kill_straight_after_the_commit_loses_nothing(stack, worker):
    assert stack.start("-c", DIES_AFTER_ITS_COMMIT).process.wait(60) == -signal.SIGKILL
    eventually(lambda: read("orphan"))


@contextmanager
def locked(name):
    """Another session's lock on a new group."""
    Group.objects.create(name=name)
    with closing(connection.copy()) as other, other.cursor() as cursor:
        cursor.execute("BEGIN")
        cursor.execute("SELECT 1 FROM auth_group WHERE name = %s FOR UPDATE", [name])
        yield lambda _pause: cursor.execute("ROLLBACK")


def test_now_succeeds_in_the_caller_when_a_lock_goes_between_its_tries():
    with locked("brief") as unlock, mock.patch.object(inline, "sleep", side_effect=unlock):
        result = tasks.locks.now("brief")
    assert result.get() == Group.objects.get(name="brief").pk
    assert [(run.attempt, run.pid) for run in read("brief")] == [(1, os.getpid()), (2, os.getpid())]


def view(request, name):
    Group.objects.create(name=f"{name} asked")
    result = tasks.locks.now(name)
    if "fail" in request.GET:
        raise KeyError
    return JsonResponse({"id": result.id, "ready": result.ready(), "groups": Group.objects.count()})


urlpatterns = [path("<name>", view)]


@pytest.fixture
def client():
    with mock.patch.dict(connection.settings_dict, ATOMIC_REQUESTS=True):
        yield Client(raise_request_exception=False)


def test_a_request_goes_on_past_a_locked_row_and_a_worker_finishes_its_job(worker, client):
    with locked("held"):
        answer = client.post("/held").json()
    assert not answer["ready"]
    job_of(answer["id"], "succeeded")
    runs = read("held")
    assert [(run.attempt, run.pid == os.getpid()) for run in runs[:4]] == [
        (1, True),
        (2, True),
        (3, True),
        (4, False),
    ]
    assert len({run.key for run in runs}) == 1
    assert Group.objects.filter(name__in=["held asked", "held was here"]).count() == 2


def test_a_request_that_fails_leaves_no_job(client):
    jobs = Job.objects.count()
    with locked("undone"):
        assert client.post("/undone?fail").status_code == 500
    assert (len(read("undone")), Job.objects.count()) == (3, jobs)


def test_a_job_may_start_others_inside_its_own_transaction(worker):
    assert tasks.starts_others.delay("nested").get(timeout=30) == [1, 1]
    eventually(lambda: len(read("nested")) == 2)


def test_a_broker_that_is_down_loses_nothing_and_raises_nothing(stack, broker):
    stack.kill_all()
    broker.kill()
    try:
        with transaction.atomic():
            results = [tasks.notes.delay_on_commit("down") for _ in range(2)]
        results.append(tasks.notes.delay("down"))
        assert {Job.objects.get(task_id=result.id).state for result in results} == {"queued"}
    finally:
        broker.start()
    stack.start_worker()
    for result in results:
        job_of(result.id, "succeeded")
    assert len(read("down")) == 3


def test_a_frozen_broker_does_not_hold_the_caller(stack, broker, worker):
    with stack.app.connection_for_write() as connected:
        server = connected.default_channel.client.info()["process_id"]
    os.kill(server, signal.SIGSTOP)
    try:
        result = tasks.notes.delay_on_commit("frozen")
    finally:
        os.kill(server, signal.SIGCONT)
    job_of(result.id, "succeeded")
    assert len(read("frozen")) == 1
