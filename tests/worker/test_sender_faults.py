"""Sending when a connection is gone or there is none to spare. No worker is needed."""

import pytest
from amqp import NotFound
from celery import group
from django.db import OperationalError, connection
from kombu.pools import ProducerPool

from celery_resilient.ledger import ledger
from celery_resilient.sending import delay, wakeups
from celery_resilient.worker.publisher import publish_due
from django_celery_resilient.models import Job
from tests.support.servers import Redis
from tests.worker import queue_tasks as tasks


def lose_connection():
    with pytest.raises(OperationalError), connection.cursor() as cursor:
        cursor.execute("SELECT pg_terminate_backend(pg_backend_pid())")


def test_a_sender_outside_any_request_gets_over_a_lost_connection(open_stack, monkeypatch):
    monkeypatch.setattr(delay, "_failed_at", [float("-inf")])
    monkeypatch.setattr(delay, "_HOLD_OFF", 0)
    open_stack(tasks)
    lose_connection()
    tasks.noted.delay("by the broker")
    result = tasks.noted.delay("into the ledger")
    assert Job.objects.filter(task_id=result.id).exists()


def test_a_job_that_has_no_way_but_the_ledger_is_not_refused_for_a_lost_connection(open_stack):
    open_stack(tasks)
    lose_connection()
    result = tasks.noted.delay_on_commit("written")
    assert Job.objects.get().task_id == result.id


def test_a_job_that_is_stored_raises_nothing_for_its_sent_event(open_stack):
    with Redis() as broker:
        open_stack(tasks, broker=broker.url, celery={"task_send_sent_event": True})
        broker.kill()
        result = tasks.noted.delay("stored")
        assert Job.objects.get().task_id == result.id


@pytest.mark.parametrize("route", [{}, {"exchange": "media", "routing_key": "video.compress"}])
def test_a_group_needs_only_one_connection_to_the_broker(open_stack, rabbitmq, monkeypatch, route):
    options = {"task_send_sent_event": True, "broker_pool_acquire_timeout": 20}
    app = open_stack(tasks, broker=rabbitmq.fresh_url(), backend="rpc://", celery=options).app
    # As with `broker_pool_limit = 1`, which would also shrink the pools of other tests' apps.
    pool = ProducerPool(app.pool, limit=1)
    monkeypatch.setattr(type(app.amqp), "producer_pool", pool)
    member = app.tasks[tasks.noted.name].si("member").set(declare=[tasks.MEDIA], **route)
    assert len(group(member.clone(), group(member.clone(), member.clone()), app=app).delay()) == 3
    assert Job.objects.count() == (0 if route else 3)
    wakeups.flush(20)


def test_a_job_that_the_broker_refuses_does_not_count_as_published(open_stack, rabbitmq):
    stack = open_stack(tasks, broker=rabbitmq.fresh_url())
    tasks.noted.apply_async_on_commit(["refused"], exchange="missing", routing_key="any", declare=[])
    [lane] = ledger().maintenance.agenda().lanes
    with pytest.raises(NotFound):
        publish_due(stack.app, lane, "worker", set())
    assert Job.objects.values_list("state", "waiting_for").get() == ("waiting", "notify")
