"""Brokers deliver a message twice, lose it, or give up on a slow consumer. Each job still runs once."""

from itertools import pairwise

import pytest
from redis import Redis

from django_celery_resilient.models import Job
from tests.project.journal import read
from tests.support.servers import RabbitMQ
from tests.support.stack import eventually
from tests.worker import fault_tasks as tasks
from tests.worker.faults import QUORUM, SHORT_LEASE, assert_no_fault_in, causes, job_of, started, stored

CONSUMER_TIMEOUT = 10


@pytest.fixture(scope="module")
def impatient_rabbitmq():
    config = [f"consumer_timeout = {CONSUMER_TIMEOUT * 1000}"]
    with RabbitMQ(config=config, advanced={"channel_tick_interval": 500}) as server:
        yield server


def restore_overdue(stack):
    """What each worker does by itself, but only every 100 s."""
    with stack.app.connection_for_write() as connection:
        connection.default_channel.qos.restore_visible(num=100, interval=1)


def test_runs_and_waits_longer_than_the_visibility_timeout_are_not_multiplied(open_stack):
    stack = open_stack(tasks, celery={"broker_transport_options": {"visibility_timeout": 2}})
    workers = stack.start_workers(2, concurrency=3)
    retried, later = tasks.failing_slowly.delay("retried"), tasks.quick.apply_async(("later",), countdown=8)
    long_runs = [tasks.held.delay("long"), tasks.held_late.delay("long and late")]

    def has_run_out():
        restore_overdue(stack)
        return Job.objects.get(task_id=retried.id).state == "dead"

    eventually(has_run_out, timeout=60)
    tasks.let_go("long"), tasks.let_go("long and late")
    assert [causes(job_of(result, "succeeded")) for result in (later, *long_runs)] == [[]] * 3
    assert [len(read(name)) for name in ("retried", "later", "long", "long and late")] == [3, 1, 1, 1]
    assert all(second.time - first.time >= 7 for first, second in pairwise(read("retried")))
    assert_no_fault_in(*workers)


def test_a_retry_needs_nothing_of_the_broker(open_stack):
    stack = open_stack(tasks, django=SHORT_LEASE)
    worker = stack.start_worker()
    result = tasks.held_then_flaky.delay("lost")
    started("lost")
    stack.app.control.cancel_consumer("celery", reply=True, limit=1, timeout=30)
    tasks.let_go("lost")
    job_of(result, "waiting")
    with Redis.from_url(stack.app.conf.broker_url) as broker:
        broker.delete("celery")
    stack.app.control.add_consumer("celery", destination=[worker.name])
    assert (causes(job_of(result, "succeeded")), len(read("lost"))) == (["error"], 2)


def test_a_message_that_comes_twice_is_one_job(open_stack):
    stack = open_stack(tasks)
    results = [tasks.held_late.delay("twice"), stack.app.send_task(tasks.quick.name, ["by name"])]
    with Redis.from_url(stack.app.conf.broker_url) as broker:
        broker.lpush("celery", *broker.lrange("celery", 0, -1))
        tasks.let_go("twice")
        stack.start_worker()
        eventually(lambda: not broker.exists("celery", "unacked"))
    assert [job_of(result, "succeeded").crashes for result in results] == [0, 0]
    assert (len(read("twice")), len(read("by name"))) == (1, 1)


@pytest.mark.parametrize("queues", ["classic", "quorum"])
def test_no_message_is_held_until_rabbitmqs_consumer_timeout(open_stack, impatient_rabbitmq, queues):
    stack = open_stack(
        tasks,
        broker=impatient_rabbitmq.fresh_url(),
        celery=QUORUM if queues == "quorum" else {},
        django={"CELERY_RESILIENT_LEASE": 1},
    )
    worker = stack.start_worker()
    results = [tasks.held.delay("long"), tasks.held_late.delay("long and late")]
    started("long"), started("long and late")
    results += [
        stack.app.send_task(tasks.quick.name, ["behind"]),
        tasks.quick.apply_async(("later",), countdown=CONSUMER_TIMEOUT + 2),
    ]
    stored(results[-1])
    tasks.let_go("long"), tasks.let_go("long and late")

    assert [causes(job_of(result, "succeeded")) for result in results] == [[]] * 4
    assert [len(read(name)) for name in ("long", "long and late", "behind", "later")] == [1] * 4
    assert (worker.alive, "PRECONDITION_FAILED" in worker.log) == (True, False)
    assert_no_fault_in(worker)


def test_a_worker_that_is_too_busy_to_read_its_messages_outlives_the_consumer_timeout(
    open_stack, impatient_rabbitmq
):
    stack = open_stack(tasks, broker=impatient_rabbitmq.fresh_url())
    pools = ["solo", "gevent"]
    workers = [stack.start_worker("-Q", pool, pool=pool, concurrency=1) for pool in pools]
    timeouts = impatient_rabbitmq.log.read_text().count("has timed out waiting for delivery")
    results = [tasks.held.apply_async((pool,), queue=pool) for pool in pools for _ in range(7)]
    eventually(
        lambda: impatient_rabbitmq.log.read_text().count("has timed out waiting for delivery") >= timeouts + 2
    )
    tasks.let_go("solo"), tasks.let_go("gevent")
    eventually(lambda: all("PRECONDITION_FAILED" in worker.log for worker in workers))

    results += [tasks.held.apply_async((pool,), queue=pool) for pool in pools]
    assert [causes(job_of(result, "succeeded")) for result in results] == [[]] * 16
    assert [len(read(pool)) for pool in pools] == [8, 8]


def test_a_message_that_a_busy_worker_has_received_survives_that_worker_and_the_broker(open_stack):
    stack = open_stack(tasks, django={"CELERY_RESILIENT_LEASE": 1})
    doomed = stack.start_worker(concurrency=1)
    tasks.held.delay("long")
    started("long")
    behind = stack.app.send_task(tasks.quick.name, ["behind"])
    job_of(behind, "queued")
    doomed.kill()
    with Redis.from_url(stack.app.conf.broker_url) as broker:
        broker.flushdb()
    tasks.let_go("long")
    stack.start_worker()
    assert (causes(job_of(behind, "succeeded")), len(read("behind"))) == ([], 1)
