"""`ResilientBackend`, used through Django's own task API."""

import asyncio
from datetime import timedelta

import pytest
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction

from django_celery_resilient.models import DeadLetter, Job
from django_celery_resilient.operations import jobs
from tests.support.stack import eventually, sqlite_in

api = pytest.importorskip("django.tasks")

SHOP = "tests.django_tasks.shop"
BACKEND = {
    "BACKEND": "django_celery_resilient.backend.ResilientBackend",
    "QUEUES": ["default", "mail"],
    "OPTIONS": {"POLICY": "shop", "TASK_POLICIES": {f"{SHOP}.tasks.flaky": "vendor"}},
}


@pytest.fixture
def tasks(settings):
    settings.TASKS = {"default": BACKEND}
    from tests.django_tasks.shop import tasks

    tasks.seen.clear()
    return tasks


@pytest.fixture
def signalled():
    heard = []

    def hear(signal, sender, task_result, **_kwargs):
        heard.append((sender.__name__, task_result.status, task_result.attempts, len(task_result.errors)))

    signals = (api.signals.task_enqueued, api.signals.task_started, api.signals.task_finished)
    for signal in signals:
        signal.connect(hear)
    yield heard
    for signal in signals:
        signal.disconnect(hear)


@pytest.mark.django_db
class TestOnTheVirtualClock:
    def test_a_result_follows_its_task_and_can_be_found_by_its_id(self, resilient, tasks):
        result = tasks.add.using(priority=5).enqueue(2, b=3)
        assert (result.status, result.attempts, result.enqueued_at) == ("READY", 0, resilient.now)
        assert tasks.add.get_result(result.id) == result
        resilient.drain()
        result.refresh()
        assert (result.status, result.return_value, result.attempts) == ("SUCCESSFUL", [2, 3, 5], 1)
        assert result.enqueued_at <= result.started_at <= result.last_attempted_at <= result.finished_at
        found = api.default_task_backend.get_result(result.id)
        assert (found.args, found.kwargs, found.task.priority) == ([2], {"b": 3}, 5)
        assert resilient.job().row.policy == "shop"

    @pytest.mark.parametrize("result_id", ["nothing", "", "\0", "x" * 10_000])
    def test_an_unknown_id_does_not_exist(self, tasks, result_id):
        with pytest.raises(api.exceptions.TaskResultDoesNotExist):
            tasks.add.get_result(result_id)

    def test_retries_show_in_the_context_the_result_and_the_signals(self, resilient, tasks, signalled):
        result = tasks.flaky.enqueue(1, "hunter2")
        resilient.drain()
        result.refresh()
        assert tasks.seen == [(1, "RUNNING", 0), (2, "RUNNING", 1)]
        assert (result.return_value, result.attempts) == (result.id, 2)
        assert [error.exception_class for error in result.errors] == [ConnectionError]
        assert {sender for sender, *_ in signalled} == {"ResilientBackend"}
        assert [each[1:] for each in signalled] == [
            ("READY", 0, 0),
            ("RUNNING", 1, 0),
            ("RUNNING", 2, 1),
            ("SUCCESSFUL", 2, 1),
        ]
        row = resilient.job().row
        assert (row.policy, "hunter2" in row.arguments) == ("vendor", False)

    def test_a_failure_is_a_letter_and_its_replay_mends_the_result(self, resilient, tasks, signalled):
        result = tasks.broken.enqueue()
        resilient.drain()
        resilient.letter()
        result.refresh()
        assert (result.status, result.attempts, result.errors[0].exception_class) == ("FAILED", 1, KeyError)
        assert "in broken" in result.errors[0].traceback
        assert signalled[-1][1:] == ("FAILED", 1, 1)
        tasks.seen.append("mended")
        DeadLetter.objects.replay()
        resilient.drain()
        result.refresh()
        assert (result.status, result.return_value, result.attempts) == ("SUCCESSFUL", None, 2)

    def test_a_cancelled_task_has_failed(self, resilient, tasks):
        result = tasks.add.enqueue(1)
        jobs.cancel(Job.objects.all())
        resilient.drain()
        result.refresh()
        assert (result.status, result.errors[0].exception_class.__name__) == ("FAILED", "TaskRevokedError")

    def test_run_after_and_priority(self, resilient, tasks):
        tasks.add.using(run_after=resilient.now + timedelta(days=2), priority=100).enqueue(1000)
        for priority in (0, -100, 2, -1, 100, 1):
            tasks.add.using(priority=priority).enqueue(priority)
        resilient.advance(timedelta(days=2, seconds=-1))
        assert tasks.seen == [100, 2, 1, 0, -1, -100]
        resilient.advance(1)
        assert tasks.seen[-1] == 1000

    def test_a_task_is_part_of_its_callers_transaction(self, resilient, tasks):
        with transaction.atomic():
            tasks.add.enqueue(1)
            transaction.set_rollback(True)
        assert not Job.objects.exists()

    def test_only_json_goes_in_and_comes_out(self, resilient, tasks):
        with pytest.raises(TypeError, match="Unsupported type"):
            tasks.add.enqueue(object())
        result = tasks.unserialisable.enqueue()
        resilient.drain()
        result.refresh()
        assert (resilient.letter().error_type, result.status) == ("TypeError", "FAILED")


@pytest.mark.parametrize(
    ("options", "text"), [({"policy": "a"}, "Did you mean 'POLICY'"), ({"POLICY": 3}, "a Policy or its name")]
)
def test_a_bad_option_is_refused(settings, options, text):
    settings.TASKS = {"default": BACKEND | {"OPTIONS": options}}
    with pytest.raises(ImproperlyConfigured, match=text):
        api.task_backends["default"]


def test_a_policy_for_what_is_no_task_fails_the_system_check(settings, tasks):
    assert api.task_backends["default"].check() == []
    settings.TASKS = {"default": BACKEND | {"OPTIONS": {"TASK_POLICIES": {f"{SHOP}.tasks.flakey": "a"}}}}
    [error] = api.task_backends["default"].check()
    assert "flakey" in error.msg


def test_a_real_worker_finds_an_apps_tasks_and_runs_them_on_their_queues(open_stack, tasks, redis, tmp_path):
    project = {"TASKS": {"default": BACKEND}, "INSTALLED_APPS": [*settings.INSTALLED_APPS, SHOP]}
    stack = open_stack(broker=redis.fresh_url(), database=sqlite_in(tmp_path), django=project)
    greeting, total = asyncio.run(tasks.greet.aenqueue("ann")), tasks.add.enqueue(1, 2)
    worker = stack.start_worker(concurrency=1)
    eventually(lambda: tasks.add.get_result(total.id).return_value == [1, 2, 3])
    assert tasks.greet.get_result(greeting.id).status == "READY"
    stack.app.control.add_consumer("mail", destination=[worker.name])
    eventually(lambda: asyncio.run(tasks.greet.aget_result(greeting.id)).return_value == "ann 1")
