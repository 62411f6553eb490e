"""Eager mode and direct calls. No test here may touch the database."""

from datetime import UTC, datetime, timedelta

import pytest
from celery import chain, shared_task
from django.db import transaction

from celery_resilient import GaveUp, PermanentError, Policy, ResilientTask, StepFailed, step
from tests.starting.tasks import calls, script, steady, tracked, untracked, values

DOWN = ConnectionError("down")


def test_eager_mode_retries_at_once_with_one_key(eager):
    script[7] = [DOWN] * 4
    assert steady.delay(7).get() == 7
    assert [attempt for _, attempt, _ in calls] == [1, 2, 3, 4, 5]
    assert len({key for *_, key in calls}) == 1


@pytest.mark.parametrize(("error", "runs"), [(DOWN, 5), (PermanentError(), 1)])
def test_eager_mode_ends_with_the_real_error(eager, error, runs):
    script[7] = [error] * 9
    with pytest.raises(type(error)):
        steady.delay(7).get()
    assert len(calls) == runs


def test_eager_mode_keeps_the_tasks_own_retries(eager):
    script.update({1: [KeyError()], 2: [lambda: steady.retry(args=(3,))]})
    assert (tracked.delay(1).get(), steady.delay(2).get(), values()) == (1, 3, [1, 1, 2, 3])


@shared_task(base=ResilientTask)
def workflow(value):
    step.run("first", lambda: steady.run("first"))
    step.delay("nap", timedelta(days=3))
    step.poll("ready", lambda: steady.run("ready"), interval=3600)
    return step.run("last", lambda: (steady.run("last"), value))


def test_eager_mode_resumes_steps_and_skips_their_waits(eager):
    script.update(ready=[bool], last=[DOWN])
    assert chain(steady.s(7), workflow.s()).delay().get() == ["last", 7]
    assert values() == [7, "first", "ready", "ready", "last", "last"]


@shared_task(base=ResilientTask, policy=Policy("eager-hurried", deadline=60))
def hurried():
    step.delay(3600)


def test_skipped_waits_count_towards_the_deadline(eager):
    with pytest.raises(GaveUp, match="deadline"):
        hurried.delay().get()


@pytest.mark.parametrize("task", [steady, tracked, untracked])
def test_every_way_to_start_is_eager_too(eager, task):
    assert task.at(datetime(2100, 1, 1, tzinfo=UTC), 1).get() == 1
    assert task.now(2).get() == 2
    assert task.chunks([(3,), (4,), (5,)], 2).delay().get() == [[3, 4], [5]]


def test_an_eager_chunk_resumes_from_the_item_that_failed():
    script.update({2: [DOWN], 3: [lambda: steady.retry(countdown=5)]})
    assert steady.chunks([(1,), (2,), (3,)], 3).apply().get() == [[1, 2, 3]]
    assert values() == [1, 2, 2, 3, 3]


def test_an_eager_chunk_of_a_tracked_task_resumes_after_its_own_retry():
    script[2] = [KeyError()]
    assert tracked.chunks([(1,), (2,)], 2).apply().get() == [[1, 2]]
    assert values() == [1, 2, 2]


def test_now_raises_the_error_of_a_task_that_is_not_tracked():
    script[7] = [DOWN]
    with pytest.raises(ConnectionError):
        untracked.now(7)


@pytest.mark.django_db(transaction=True)
def test_an_eager_delay_on_commit_waits_for_the_commit_and_writes_nothing(eager, django_assert_num_queries):
    with transaction.atomic():
        with django_assert_num_queries(0):
            steady.delay_on_commit(7)
        assert values() == []
    assert values() == [7]


def test_a_direct_call_runs_the_body_once():
    script[7] = [DOWN]
    with pytest.raises(ConnectionError):
        steady(7)
    assert values() == [7]


def test_a_direct_call_runs_each_step_once_and_does_not_sleep():
    assert workflow(7) == ["last", 7]
    script["last"] = [DOWN]
    with pytest.raises(StepFailed) as raised:
        workflow(7)
    assert raised.value.__cause__.args == DOWN.args
