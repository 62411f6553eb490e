"""`task.now()`."""

import asyncio
import signal
import sys
from contextlib import nullcontext, suppress
from datetime import timedelta
from unittest import mock

import pytest
from celery import shared_task
from celery.backends.base import DisabledBackend
from django.db import DatabaseError, connection, transaction
from django.test.utils import CaptureQueriesContext

from celery_resilient import PermanentError, ResilientTask, TransientError, step
from django_celery_resilient.models import DeadLetter, Job, Pause, RetryPolicy
from tests.starting.tasks import STEADY, calls, guarded, script, steady, tracked, values, write, written

DOWN = ConnectionError("down")


@pytest.fixture(params=["autocommit", "transaction"])
def caller(request):
    return transaction.atomic if request.param == "transaction" else nullcontext


def test_a_success_is_ready_at_once_and_can_be_looked_up(resilient, caller):
    with caller():
        result = steady.now(7)
    assert (result.ready(), result.get()) == (True, 7)
    resilient.drain()
    row = resilient.job(result).row
    assert (values(), row.state, row.key, row.message) == ([7], "succeeded", "order-7", None)


@pytest.mark.parametrize(("stores", "state"), [(False, "PENDING"), (True, "SUCCESS")])
def test_its_result_is_stored_if_celery_stores_eager_results(resilient, monkeypatch, stores, state):
    monkeypatch.setattr(steady, "store_eager_result", stores)
    assert steady.AsyncResult(steady.now(7).id).state == state


def test_a_success_at_once_is_one_write_and_keeps_no_arguments(resilient):
    steady.now(1)
    with CaptureQueriesContext(connection) as queries:
        result = steady.now(7)
    assert [query["sql"].split()[0] for query in queries if "resilient_" in query["sql"]] == ["INSERT"]
    assert resilient.job(result).row.arguments == ""


def test_three_tries_take_under_a_second(resilient, caller):
    script[7] = [DOWN, DOWN]
    with caller():
        assert steady.now(7).get() == 7
    assert timedelta() < resilient.elapsed < timedelta(seconds=1)
    assert resilient.job().attempts == 3


def test_the_background_goes_on_with_the_attempts_and_the_key(resilient, caller):
    script[7] = [DOWN] * 4
    with caller():
        result = steady.now(7)
    assert (result.ready(), len(calls)) == (False, 3)
    resilient.drain()
    assert (result.get(), [attempt for _, attempt, _ in calls]) == (7, [1, 2, 3, 4, 5])
    assert len({key for *_, key in calls}) == 1
    assert resilient.job().waits[2:] == [40, 80]


def test_the_last_attempt_is_kept_for_the_background(resilient):
    RetryPolicy.objects.create(name=STEADY.name, max_attempts=2)
    script[7] = [DOWN] * 2
    steady.now(7)
    assert len(calls) == 1
    resilient.drain()
    assert resilient.letter().attempts.count() == 2


@pytest.mark.parametrize(
    ("task", "error"), [(steady, PermanentError("no")), (steady, ZeroDivisionError()), (tracked, DOWN)]
)
def test_an_error_that_gets_no_retry_is_raised_and_makes_no_letter(resilient, caller, task, error):
    script[7] = [error]
    with caller(), pytest.raises(type(error)):
        task.now(7)
    resilient.drain()
    assert (len(calls), resilient.job().state, DeadLetter.objects.count()) == (1, "failed", 0)


@pytest.mark.parametrize(
    "action", [TransientError(retry_after=30), lambda: steady.snooze(30), lambda: steady.retry(countdown=30)]
)
def test_a_wait_that_is_asked_for_is_spent_in_the_background(resilient, action):
    script[7] = [action]
    result = steady.now(7)
    assert (result.ready(), resilient.elapsed) == (False, timedelta())
    resilient.drain()
    assert result.get() == 7
    assert resilient.elapsed >= timedelta(seconds=30)


def test_a_retry_may_change_the_arguments(resilient):
    script[7] = [lambda: steady.retry(args=(8,), countdown=1)]
    result = steady.now(7)
    assert (resilient.job().row.key, resilient.job().row.arguments) == ("order-8", "(8,) {}")
    resilient.drain()
    assert result.get() == 8


def test_a_task_may_replace_itself(resilient):
    script[7] = [lambda: steady.replace(guarded.s(8))]
    result = steady.now(7)
    resilient.drain()
    assert result.get() == 8


def test_each_failed_try_is_rolled_back_and_the_callers_writes_stay(resilient):
    script[7] = [write("first", DOWN), write("second")]
    with transaction.atomic():
        write("caller")()
        steady.now(7)
    assert written() == ["caller", "second"]


def test_retry_later_keeps_the_writes_of_its_try(resilient):
    script[7] = [lambda: [write("first")(), steady.retry_later("no stock")]]
    with transaction.atomic():
        assert steady.now(7).get() == 7
    assert written() == ["first"]


def test_a_rollback_takes_the_background_job_with_it(resilient):
    script[7] = [DOWN] * 3
    with suppress(KeyError), transaction.atomic():
        steady.now(7)
        raise KeyError
    assert not Job.objects.exists()


def test_an_error_that_ends_the_whole_transaction_is_raised(resilient):
    script[7] = [DOWN]
    no_savepoint = mock.patch.object(connection, "savepoint_rollback", side_effect=DatabaseError)
    with transaction.atomic(), no_savepoint, pytest.raises(ConnectionError):
        steady.now(7)
    assert (len(calls), Job.objects.count()) == (1, 0)


def test_an_open_breaker_sends_it_to_the_background_untried(resilient):
    script[1] = [DOWN]
    guarded.now(1)
    result = guarded.now(2)
    resilient.advance(599)
    assert (values(), resilient.job(result).state) == ([1], "held")
    resilient.drain()
    assert result.get() == 2


def test_a_pause_sends_it_to_the_background_untried(resilient, caller):
    Pause.objects.create(policy=STEADY.name)
    with caller():
        steady.now(7)
    resilient.drain()
    assert (values(), resilient.job().state) == ([], "held")


def test_no_alarm_is_set_in_the_caller(resilient):
    RetryPolicy.objects.create(name=STEADY.name, timeout=30)
    own = signal.getsignal(signal.SIGALRM)
    script[7] = [lambda: signal.getsignal(signal.SIGALRM) is own]
    assert steady.now(7).get() is True


def workflow(seen, *, atomic=False):
    def body():
        step.run("first", lambda: [seen.append("first"), write("first")()], atomic=atomic)
        step.delay("nap", 60)
        return step.run("second", lambda: seen.append("second") or "done")

    return [body] * 3


def test_steps_run_in_the_caller_until_one_must_wait(resilient):
    script[7] = workflow(seen := [])
    result = steady.now(7)
    assert seen == ["first"]
    resilient.drain()
    assert (result.get(), seen, resilient.job().waits) == ("done", ["first", "second"], [60])


@pytest.mark.parametrize("atomic", [False, True])
def test_a_step_that_cannot_run_in_the_callers_transaction_sends_it_to_the_background(resilient, atomic):
    script[7] = workflow([], atomic=atomic)
    with transaction.atomic():
        result = steady.now(7)
    assert written() == []
    resilient.drain()
    assert (result.get(), written(), resilient.job().attempts) == ("done", ["first"], 1)


@pytest.fixture
def through_an_exchange(monkeypatch):
    route = {"exchange": "celery", "routing_key": "celery"}
    monkeypatch.setattr(steady, "_exec_options", steady._get_exec_options() | route)


def test_a_job_that_only_the_broker_can_deliver_repeats_no_step(resilient, through_an_exchange):
    script[7] = workflow(seen := [])
    steady.now(7)
    resilient.drain()
    assert seen == ["first", "second"]


def test_a_job_that_only_the_broker_can_deliver_keeps_its_idempotency_key(resilient, through_an_exchange):
    keys = []
    script[7] = [lambda: (keys.append(steady.idempotency_key), len(keys) == 1 and steady.snooze(60))] * 2
    steady.now(7)
    resilient.drain()
    assert keys == [keys[0]] * 2


def test_a_second_try_resumes_after_the_finished_steps(resilient):
    script["inner"] = [DOWN]
    script[7] = [lambda: [step.run("a", write("a")), step.run("b", lambda: steady.run("inner"))]] * 2
    assert steady.now(7).get() == [None, "inner"]
    assert (written(), resilient.job().steps) == (["a"], ["a", "b"])


def test_a_worker_finishes_the_steps_of_a_caller_that_died(resilient):
    script[7] = [lambda: [step.run("a", write("a")), sys.exit(1)], lambda: step.run("a", write("again"))]
    with pytest.raises(SystemExit):
        steady.now(7)
    resilient.advance(599)
    assert len(calls) == 1
    resilient.drain()
    assert (written(), resilient.job().state) == (["a"], "succeeded")


def test_the_tasks_hooks_see_each_try(resilient):
    script[7] = [DOWN]
    with mock.patch.multiple(
        type(steady.app.tasks[steady.name]), on_retry=mock.DEFAULT, on_success=mock.DEFAULT
    ) as hooks:
        steady.now(7)
    assert [hook.call_count for hook in hooks.values()] == [1, 1]


def test_one_job_may_run_another_now(resilient):
    script[7], script[8] = (
        [lambda: step.run("a", lambda: guarded.now(8).result)],
        [lambda: step.run("a", int)],
    )
    result = steady.delay(7)
    resilient.drain()
    assert (result.get(), Job.objects.filter(state="succeeded").count()) == (0, 2)


@shared_task(base=ResilientTask)
async def asynchronous():
    return await step.arun("a", lambda: 1)


@pytest.mark.django_db(transaction=True)
def test_an_async_body_runs_in_the_caller_unless_it_has_a_transaction(resilient):
    assert asynchronous.now().get() == 1
    with transaction.atomic():
        assert not asynchronous.now().ready()


def test_an_event_loop_is_told_how_to_call_it(resilient):
    async def view():
        steady.now(7)

    with pytest.raises(RuntimeError, match="sync_to_async"):
        asyncio.run(view())


def test_a_job_in_the_background_is_not_ready_in_a_project_with_no_result_backend(db):
    script[7] = [TransientError("later", retry_after=60)]
    assert isinstance(steady.backend, DisabledBackend)
    assert steady.now(7).ready() is False
