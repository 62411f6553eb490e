"""From a message to success or a dead letter, on a real prefork worker."""

import time
from itertools import pairwise

import pytest

from django_celery_resilient.models import DeadLetter, Job, RetryPolicy
from tests.project.journal import read
from tests.support.stack import eventually, sqlite_in
from tests.worker import basic_tasks as tasks


@pytest.fixture(
    scope="module", autouse=True, params=["redis-postgres", "rabbitmq-mariadb", "filesystem-sqlite"]
)
def stack(request, open_shared_stack, tmp_path_factory):
    options = {}
    if request.param == "rabbitmq-mariadb":
        options["broker"] = request.getfixturevalue("rabbitmq").fresh_url()
        options["database"] = request.getfixturevalue("mariadb").create_database()
    elif request.param == "filesystem-sqlite":
        folder = tmp_path_factory.mktemp("broker")
        transport = {"data_folder_in": str(folder), "data_folder_out": str(folder), "polling_interval": 0.05}
        transport["control_folder"] = str(tmp_path_factory.mktemp("control"))
        # Kombu's own filesystem transport now and then lets a worker read a file that is half written.
        celery = {"broker_transport": "resilient_demo.folder_broker:Transport"}
        options = {"broker": "filesystem://", "celery": celery | {"broker_transport_options": transport}}
        options["database"] = sqlite_in(tmp_path_factory.mktemp("database"))
    stack = open_shared_stack(tasks, backend="django-db", **options)
    stack.start_worker()
    yield stack
    stack.kill_all()


def job_of(result, state):
    return eventually(lambda: Job.objects.get(task_id=result.id, state=state))


def letter_of(result):
    return job_of(result, "dead").letter


def test_a_transient_error_is_retried_and_never_before_its_backoff():
    result = tasks.flaky.delay("twice", 2)
    job = job_of(result, "succeeded")
    runs = read("twice")
    assert result.get() == 3
    assert [(run.attempt, run.retries) for run in runs] == [(1, 0), (2, 1), (3, 2)]
    assert all(b.time - a.time >= wait for (a, b), wait in zip(pairwise(runs), (0.3, 0.6), strict=True))
    assert len({run.key for run in runs}) == 1
    assert (job.key, job.message, job.arguments) == ("order-twice", None, "")
    assert [attempt.why[-14:] for attempt in job.attempts.all()] == ["attempt 1 of 3", "attempt 2 of 3"]


def test_attempts_with_no_wait_each_get_the_arguments_as_sent():
    result = tasks.flaky_with_no_wait.delay("instant", 2, [])
    assert job_of(result, "succeeded").attempts.count() == 2
    assert [(run.attempt, run.items) for run in read("instant")] == [(n, ["changed"]) for n in (1, 2, 3)]


def test_running_out_of_attempts_makes_a_letter_and_celery_sees_the_real_error():
    result = tasks.flaky.delay("always", 99)
    letter = letter_of(result)
    assert (letter.reason, letter.error_type, letter.attempts.count()) == ("exhausted", "ConnectionError", 3)
    assert letter.place == "tests.worker.basic_tasks.flaky"
    assert isinstance(result.result, ConnectionError)


def test_an_unknown_error_runs_once_and_its_replay_resolves_the_letter():
    result = tasks.buggy_once.delay("bug")
    letter = letter_of(result)
    assert (letter.reason, letter.status, len(read("bug"))) == ("unknown_error", "open", 1)
    assert "KeyError: 'sku'" in letter.traceback

    assert DeadLetter.objects.filter(pk=letter.pk).replay() == 1

    eventually(lambda: DeadLetter.objects.get(pk=letter.pk).status == "resolved")
    first, second = read("bug")
    assert (second.key, second.attempt) == (first.key, 1)
    assert tasks.buggy_once.AsyncResult(result.id).get() == "fixed"


def test_a_replay_that_fails_reopens_the_same_letter():
    letter = letter_of(tasks.flaky_with_no_wait.delay("again", 99, []))
    DeadLetter.objects.filter(pk=letter.pk).replay()
    eventually(lambda: DeadLetter.objects.get(pk=letter.pk, status="open").attempts.count() == 6)


def test_except_exception_cannot_swallow_a_timeout():
    letter = letter_of(tasks.stubborn.delay("stubborn"))
    assert (letter.reason, len(read("stubborn"))) == ("timeout", 2)
    assert [attempt.cause for attempt in letter.attempts] == ["timeout", "timeout"]


def test_a_body_that_swallows_everything_is_killed_and_its_stack_is_kept():
    result = tasks.deaf.delay("deaf")
    letter = letter_of(result)
    assert (letter.reason, letter.timed_out, letter.job.crashes, len(read("deaf"))) == ("timeout", True, 0, 1)
    assert "in deaf" in letter.traceback
    assert result.state == "FAILURE"


def test_a_deadline_ends_the_job_whatever_attempts_are_left():
    assert letter_of(tasks.hurried.delay()).reason == "deadline"


def test_an_override_reaches_the_running_worker_within_two_seconds():
    letter_of(tasks.always_down.delay("before"))
    RetryPolicy.objects.filter(name="tunable").update(max_attempts=4)
    time.sleep(2)
    letter_of(tasks.always_down.delay("after"))
    assert (len(read("before")), len(read("after"))) == (2, 4)


def test_a_snooze_spends_no_attempt_and_retry_later_spends_one():
    job = job_of(tasks.polite.delay("polite"), "succeeded")
    assert [run.attempt for run in read("polite")] == [1, 1, 2]
    assert [attempt.why for attempt in job.attempts.all()] == [
        "snoozed for 0.3 s",
        "the stock is not in yet; attempt 1 of 3",
    ]


def test_an_async_body_is_awaited_and_its_threads_see_the_request():
    result = tasks.asynchronous.delay("async")
    job_of(result, "succeeded")
    assert result.get() == "awaited"
    assert [run.task_id for run in read("async")] == [result.id] * 2


def test_an_async_body_can_snooze():
    assert job_of(tasks.drowsy.delay("drowsy"), "succeeded").attempts.get().cause == "snooze"


def test_a_task_classifies_its_own_errors():
    assert (letter_of(tasks.picky.delay("picky")).reason, len(read("picky"))) == ("permanent", 2)


def test_celerys_retry_keeps_its_count_and_arguments_and_its_refusal_is_final():
    letter = letter_of(tasks.retries_itself.delay("own", 10))
    assert [(run.number, run.retries) for run in read("own")] == [(10, 0), (11, 1), (12, 2)]
    assert (letter.reason, letter.error_type, letter.arguments) == (
        "exhausted",
        "ConnectionError",
        "('own', 12) {}",
    )


def test_autoretry_for_keeps_its_count():
    assert (letter_of(tasks.retries_automatically.delay("auto")).reason, len(read("auto"))) == (
        "exhausted",
        2,
    )


@pytest.mark.parametrize(
    ("how", "state", "runs"),
    [
        ("transient", "dead", 1),
        ("expected", "failed", 1),
        ("ignore", "succeeded", 1),
        ("reject", "dead", 1),
        ("requeue", "succeeded", 2),
    ],
)
def test_a_tracked_task_gets_no_run_that_it_did_not_ask_for(how, state, runs):
    job = job_of(tasks.tracked.delay(how, how), state)
    assert len(read(how)) == runs
    assert DeadLetter.objects.filter(job=job).exists() == (state == "dead")


def test_a_countdown_waits_in_the_ledger():
    sent = time.time()
    result = tasks.flaky.apply_async(("later", 0), countdown=1.5)
    assert job_of(result, "waiting").waiting_for == "eta"
    job_of(result, "succeeded")
    assert read("later")[0].time >= sent + 1.5


def test_the_same_task_id_sent_again_runs_again():
    for _ in range(2):
        tasks.flaky.apply_async(("same id", 0), task_id="fixed")
    eventually(lambda: Job.objects.filter(task_id="fixed", state="succeeded").count() == 2)


def test_a_message_that_expires_before_its_first_attempt_is_revoked():
    result = tasks.flaky.apply_async(("expired", 0), countdown=5, expires=1)
    job_of(result, "cancelled")
    assert (result.state, read("expired")) == ("REVOKED", [])


def test_the_worker_logged_no_fault_of_its_own(stack):
    assert "background thread" not in stack.processes[0].log
