"""A project's own code, in the kit and in `now()`. tests/worker/test_project_code.py has it on a worker."""

import threading

import pytest
from celery import shared_task
from django.db import connection

from celery_resilient import ResilientTask, step
from celery_resilient.execution import inline
from django_celery_resilient import maintenance
from django_celery_resilient.models import Job
from django_celery_resilient.operations import jobs

runs = []


@pytest.fixture(autouse=True)
def _no_runs_yet():
    runs.clear()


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


@shared_task(base=ResilientTask, bind=True)
def rerouted_after_a_step(self):
    step.run("charge", lambda: runs.append("charged"))
    raise self.retry(exchange="media", routing_key="video.compress")


def test_a_retry_through_an_exchange_cannot_repeat_a_step(resilient):
    rerouted_after_a_step.delay()
    resilient.drain()
    assert (runs, resilient.letter().error_type) == (["charged"], "celery_resilient.errors.StepError")
