"""A project's own base classes, threads and guards, beside ours."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from datetime import timedelta
from unittest import mock

import pytest
from celery import Task, shared_task
from celery.contrib.django.task import DjangoTask
from celery.exceptions import Reject
from django.db import connection, transaction

from celery_resilient import PermanentError, Policy, ResilientTask, TrackedTask, step
from celery_resilient.execution import inline
from django_celery_resilient import maintenance
from django_celery_resilient.models import Job
from django_celery_resilient.operations import jobs

runs = []


@pytest.fixture(autouse=True)
def _no_runs_yet():
    runs.clear()


@shared_task(base=ResilientTask, bind=True)
def reads_in_a_thread(self, name, with_context):
    with ThreadPoolExecutor() as pool:
        arguments = (copy_context().run, getattr) if with_context else (getattr,)
        return pool.submit(*arguments, self, name).result() == getattr(self, name)


@pytest.mark.parametrize("name", ["idempotency_key", "attempt"])
def test_a_thread_gets_the_jobs_own_value_or_an_error(resilient, name):
    right, wrong = reads_in_a_thread.delay(name, True), reads_in_a_thread.delay(name, False)
    resilient.drain()
    assert right.get() is True
    assert f"self.{name} is not known in a thread" in resilient.letter(wrong).error_message


class Ours(DjangoTask):
    pass


class Deferring(Task):
    def apply_async(self, *args, **kwargs):
        transaction.on_commit(lambda: super(Deferring, self).apply_async(*args, **kwargs))


def _echo(value):
    return value


ON_BASES = {
    name: shared_task(base=type("Base", bases, {}), name=name)(_echo)
    for name, bases in {
        "Django's first": (Ours, ResilientTask),
        "deferring first": (Deferring, ResilientTask),
        "deferring last": (ResilientTask, Deferring),
    }.items()
}


@pytest.mark.parametrize("task", ON_BASES.values(), ids=ON_BASES)
def test_the_job_is_written_in_the_transaction_whatever_the_other_base_does(resilient, task):
    with transaction.atomic():
        results = [task.delay_on_commit(1), task.at(resilient.now + timedelta(hours=1), 2), task.now(3)]
        assert Job.objects.count() == 3
    resilient.drain()
    assert [result.get() for result in results] == [1, 2, 3]


@shared_task(base=ResilientTask)
def with_a_step():
    return step.run("one", lambda: 1)


def test_a_projects_guard_on_its_connection_does_not_see_the_ledgers_sql(resilient):
    def forbid(execute, sql, *more):
        assert "resilient" not in sql
        return execute(sql, *more)

    with connection.execute_wrapper(forbid):
        results = [with_a_step.delay_on_commit(), with_a_step.delay(), with_a_step.now()]
        resilient.drain()
    assert [result.get() for result in results] == [1, 1, 1]


@shared_task(base=TrackedTask, bind=True, autoretry_for=(Exception,), max_retries=5, default_retry_delay=1)
def retried(self, how):
    runs.append(how)
    if how == "by hand":
        raise self.retry(max_retries=1, exc=KeyError())
    raise {"blip": ConnectionError(), "permanent": PermanentError(), "reject": Reject(requeue=False)}[how]


def test_one_jobs_max_retries_does_not_reach_the_next(resilient):
    resilient.allow_letters()
    for how in ("by hand", "blip"):
        retried.delay(how)
        resilient.drain()
    assert (runs.count("by hand"), runs.count("blip")) == (2, 6)


@pytest.mark.parametrize("how", ["permanent", "reject"])
def test_autoretry_for_any_exception_leaves_a_final_error_final(resilient, how):
    retried.delay(how)
    resilient.drain()
    assert (resilient.letter().reason, runs) == ("permanent", [how])


@shared_task(base=ResilientTask, bind=True, key=lambda shop: f"key-{shop}", partition=lambda shop: shop)
def moves_shop(self, shop):
    if shop == "old":
        raise self.retry(args=["new"], countdown=60)


def test_a_retry_with_new_arguments_gets_their_key_and_partition(resilient):
    moves_shop.delay("old")
    resilient.advance(1)
    row = resilient.job().row
    assert (row.state, row.key, row.partition) == ("waiting", "key-new", "new")


def test_a_job_takes_the_policy_that_its_task_has_when_it_runs(resilient):
    moves_shop.delay_on_commit("new")
    with mock.patch.object(type(moves_shop._get_current_object()), "policy", Policy("moved")):
        resilient.drain()
    assert resilient.job().row.policy == "moved"


@shared_task(base=ResilientTask)
def in_its_caller(meanwhile):
    step.run("first", lambda: None)
    return step.run("long", runs[meanwhile])


def test_a_job_that_runs_in_its_caller_cannot_be_started_on_a_worker(resilient):
    runs.append(lambda: [Job.objects.get().state, jobs.run_now(Job.objects.all())])
    assert in_its_caller.now(0).get() == ["inline", 0]


@pytest.mark.django_db(transaction=True)
def test_a_long_step_in_the_caller_is_not_taken_over(monkeypatch):
    monkeypatch.setattr(inline, "TAKE_OVER_AFTER", 2.0)

    def outlast():
        threading.Event().wait(3)
        maintenance.perform("callers")
        return Job.objects.get().state

    runs.append(outlast)
    assert in_its_caller.now(0).get() == "inline"
    assert Job.objects.get().state == "succeeded"


def test_an_error_that_now_raises_is_not_shown_as_expected(resilient):
    with pytest.raises(IndexError):
        raises.now()
    assert resilient.job().row.get_state_display() == "Failed, no dead letter"


@shared_task(base=ResilientTask)
def raises():
    raise IndexError


@shared_task(base=ResilientTask, bind=True)
def rerouted_after_a_step(self):
    step.run("charge", lambda: runs.append("charged"))
    raise self.retry(exchange="media", routing_key="video.compress")


def test_a_retry_through_an_exchange_cannot_repeat_a_step(resilient):
    rerouted_after_a_step.delay()
    resilient.drain()
    assert (runs, resilient.letter().error_type) == (["charged"], "celery_resilient.errors.StepError")
