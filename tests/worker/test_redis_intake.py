"""A backlog on Redis is taken in atomic batches, which keep Kombu's order, window and records."""

import json
import time
from itertools import takewhile
from uuid import uuid4

import pytest
import redis as redis_py
from django.db import connection, transaction

from celery_resilient.celery import redis_restore
from celery_resilient.core.fleet import WorkerInfo
from django_celery_resilient.ledger import fleet
from tests.project.journal import read
from tests.support.servers import Redis
from tests.support.stack import eventually
from tests.worker import fault_tasks as tasks
from tests.worker.faults import SHORT_LEASE, started, stored, whole_messages


@pytest.fixture(autouse=True)
def _every_message_is_whole():
    with whole_messages():
        yield


def client_of(stack):
    return redis_py.Redis.from_url(stack.config["celery"]["broker_url"])


def heard(monitor, *starts):
    """The commands that start so, up to the test's own "ECHO over"."""
    before = takewhile(lambda each: each["command"] != "ECHO over", monitor.listen())
    return [each for each in before if each["command"].startswith(starts)]


def order_of(names):
    return sorted(names, key=lambda name: started(name)[0].time)


def test_a_backlog_is_never_popped_without_its_record(open_stack):
    stack = open_stack(tasks)
    for _ in range(200):
        tasks.quick.delay("backlog")
    with client_of(stack) as client, client.monitor() as monitor:
        stack.start_worker()
        started("backlog", 200)
        eventually(lambda: not client.exists("unacked", "unacked_index"))
        client.echo("over")
        seen = heard(monitor, "EVAL ", "HSET unacked")
    assert [each["client_type"] for each in seen if each["command"].startswith("H")] == ["lua"] * 200
    assert len(seen) <= 200 + 200
    assert len(read("backlog")) == 200


def test_large_messages_come_in_small_batches(open_stack):
    stack = open_stack(tasks)
    for _ in range(4):
        tasks.quick.apply_async(("large",), headers={"padding": "x" * 300_000})
    with client_of(stack) as client, client.monitor() as monitor:
        stack.start_worker()
        started("large", 4)
        client.echo("over")
        commands = "".join(each["command"][0] for each in heard(monitor, "EVAL ", "HSET unacked"))
    assert (commands.count("H"), "HH" in commands) == (4, False)


def test_priorities_and_a_key_prefix_are_kept(open_stack):
    stack = open_stack(tasks, celery={"broker_transport_options": {"global_keyprefix": "shop:"}})
    for priority in (9, 0, 6, 3):
        tasks.quick.apply_async((f"priority {priority}",), priority=priority)
    stack.start_worker(concurrency=1)
    names = [f"priority {priority}" for priority in (0, 3, 6, 9)]
    assert order_of(names) == names
    with client_of(stack) as client:
        eventually(
            lambda: all(
                key.startswith((b"shop:_kombu", b"shop:resilient-watcher")) for key in client.scan_iter()
            )
        )


def test_one_queues_backlog_does_not_starve_another(open_stack):
    stack = open_stack(tasks)
    for queue in ("first", "second"):
        for _ in range(30):
            tasks.quick.apply_async((queue,), queue=queue)
    stack.start_worker("-Q", "first,second", concurrency=1)
    first, second = started("first", 30), started("second", 30)
    assert max(first[0].time, second[0].time) < min(first[9].time, second[9].time)


@pytest.mark.parametrize(("options", "window"), [((), 8), (("--disable-prefetch",), 2)])
def test_no_more_is_taken_than_the_window_and_a_shutdown_gives_it_back(open_stack, options, window):
    stack = open_stack(tasks)
    for _ in range(20):
        tasks.held_plain.delay("window")
    worker = stack.start_worker(*options)
    started("window", 2)
    time.sleep(0.5)  # Time in which to take too many.
    with client_of(stack) as client:
        assert 20 - client.llen("celery") - 2 == client.hlen("unacked") <= window
        worker.process.terminate()
        eventually(lambda: "Warm shutdown" in worker.log)
        tasks.let_go("window")
        worker.process.wait(30)
        assert client.hlen("unacked") == 0
        restored = [json.loads(item) for item in client.lrange("celery", 0, -1)]
    assert len(restored) + len(read("window")) == 20
    assert {message["headers"]["task"] for message in restored} == {"held_plain"}


def test_a_message_for_an_idle_worker_is_never_popped_without_its_record(open_stack):
    stack = open_stack(tasks)
    stack.start_worker()
    with client_of(stack) as client, client.monitor() as monitor:
        for number in range(1, 4):
            eventually(lambda: any(each["cmd"] == "brpop" for each in client.client_list()))
            tasks.quick.apply_async(("idle",), headers={"tenant": uuid4()})
            started("idle", number)
        client.echo("over")
        seen = heard(monitor, "HSET unacked", "BRPOP celery")
    assert [each["client_type"] for each in seen] == ["lua"] * 3


@pytest.mark.parametrize("prefix", ["", "shop:"])
def test_what_a_dead_worker_had_taken_and_not_stored_comes_back_whatever_its_clock_said(open_stack, prefix):
    stack = open_stack(
        tasks, celery={"broker_transport_options": {"global_keyprefix": prefix}}, django=SHORT_LEASE
    )
    doomed = stack.start_worker()
    with client_of(stack) as client, transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("LOCK TABLE resilient_job")
        tasks.quick.delay("taken")
        [tag] = eventually(lambda: client.hkeys(f"{prefix}unacked"))
        client.zadd(f"{prefix}unacked_index", {tag: time.time() + 600})
        doomed.kill()
        cursor.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )
    stack.start_worker()
    assert len(started("taken")) == 1


def test_only_a_message_that_becomes_a_job_here_is_restored_early(open_stack):
    stack = open_stack(tasks)
    fleet.register(WorkerInfo("gone", "project", "gone", 1, ("celery",), ()))
    tasks.quick.apply_async(["ours"], task_id="ours")
    tasks.quick.apply_async(["elsewhere"], queue="without the package")
    stack.app.send_task("plain.of.another.worker")
    with stack.app.connection_for_read() as broker, client_of(stack) as client:
        for queue in ("celery", "celery", "without the package"):
            broker.default_channel.basic_get(queue)
        assert redis_restore.restore(stack.app)
        assert [json.loads(each)["headers"]["id"] for each in client.lrange("celery", 0, -1)] == ["ours"]
        assert client.hlen("unacked") == 2


def test_a_watching_connection_that_redis_has_closed_costs_no_reconnect(open_stack):
    stack = open_stack(tasks)
    worker = stack.start_worker()
    with client_of(stack) as client:
        here = str(client.client_info()["db"])

        def watchers():
            return [
                each["id"] for each in client.client_list() if (each["cmd"], each["db"]) == ("blmove", here)
            ]

        [closed] = eventually(watchers)
        client.client_kill_filter(_id=closed)
        eventually(watchers)
    assert "Connection to broker lost" not in worker.log


def test_a_batch_outlives_the_worker_that_took_it(open_stack):
    stack = open_stack(tasks, django=SHORT_LEASE)
    results = [tasks.held_late.delay("doomed"), *(tasks.quick.delay("behind") for _ in range(3))]
    worker = stack.start_worker(concurrency=1)
    stored(*results)
    started("doomed")
    worker.kill()
    tasks.let_go("doomed")
    stack.start_worker(concurrency=1)
    assert len(started("behind", 3)) == 3


def test_a_message_that_the_script_cannot_read_is_left_to_kombu(open_stack):
    stack = open_stack(tasks)
    tasks.quick.delay("before")
    tasks.quick.apply_async(("odd",), headers={"note": "\ud800"})
    tasks.quick.delay("after")
    stack.start_worker(concurrency=1)
    assert order_of(["after", "odd", "before"]) == ["before", "odd", "after"]


def edit(client, index, old, new):
    client.lset("celery", index, client.lindex("celery", index).replace(old, new))


def test_an_envelope_that_is_not_utf8_runs(open_stack):
    stack = open_stack(tasks)
    tasks.quick.apply_async(("latin",), headers={"note": "cafe"})
    with client_of(stack) as client:
        edit(client, 0, b'"cafe"', b'"caf\xe9"')
    stack.start_worker()
    assert len(started("latin")) == 1


def test_envelopes_that_end_a_worker_end_one_each_and_lose_no_neighbour(open_stack):
    stack = open_stack(tasks)
    for name in ("left", "broken", "broken", "right"):
        tasks.quick.apply_async((name,), headers={"note": "here"})
    with client_of(stack) as client:
        edit(client, 1, b'"here"', b'{"__type__": "unheard of", "__value__": 1}')
        edit(client, 2, b'"here"', b"0x10")  # Redis reads this, and Python does not.
        for _ in range(2):
            stack.start_worker(wait=False).process.wait(60)
        worker = stack.start_worker()
        assert (len(started("left")), len(started("right")), worker.alive) == (1, 1, True)
        eventually(lambda: not client.exists("unacked"))


@pytest.fixture
def own_stack(open_stack):
    """On a Redis of its own, whose settings the test may change."""
    with Redis() as broker:
        stack = open_stack(tasks, broker=broker.url)
        yield stack
        stack.kill_all()


def test_a_redis_that_refuses_the_script_is_served_in_kombus_way(own_stack):
    for _ in range(5):
        tasks.quick.delay("refused")
    with client_of(own_stack) as client:
        client.execute_command("ACL", "SETUSER", "default", "-eval")
    own_stack.start_worker()
    assert len(started("refused", 5)) == 5


def test_draining_a_redis_that_is_out_of_memory_frees_it(own_stack):
    for _ in range(30):
        tasks.held_late.delay("full")
    own_stack.start_worker()
    started("full", 2)
    with client_of(own_stack) as client:
        client.config_set("maxmemory", 1)
        tasks.let_go("full")
        started("full", 30)
        eventually(lambda: not client.exists("celery", "unacked", "unacked_index"))


def test_a_window_that_is_half_free_is_filled_before_the_connection_idles(open_stack):
    stack = open_stack(tasks)
    tasks.quick.delay("makes room")
    for _ in range(20):
        tasks.held_late.delay("long")
    stack.start_worker()
    started("long", 2)
    with client_of(stack) as client:
        eventually(lambda: client.llen("celery") <= 20 - 8)


def test_gevent_starts_no_batch_of_jobs_after_it_is_told_to_stop(open_stack):
    stack = open_stack(tasks)
    for _ in range(40):
        tasks.held.delay("green")
    worker = stack.start_worker(pool="gevent", concurrency=4)
    started("green", 4)
    worker.process.terminate()
    eventually(lambda: "Warm shutdown" in worker.log)
    tasks.let_go("green")
    worker.process.wait(60)
    assert len(read("green")) <= 4 + 4


def test_gevent_does_not_sleep_on_a_window_that_an_ack_has_opened(open_stack):
    stack = open_stack(tasks)
    for _ in range(100):
        tasks.quick.delay("narrow")
    stack.start_worker("--prefetch-multiplier=1", pool="gevent", concurrency=1)
    assert len(started("narrow", 100)) == 100  # At one for each of Kombu's timeouts, this gives up.


def test_a_queue_that_needs_no_acks_leaves_no_record(open_stack):
    stack = open_stack(tasks, "tests.worker.ackless_queue")
    for _ in range(20):
        tasks.held_plain.delay("ackless")
    tasks.let_go("ackless")
    stack.start_worker()
    assert len(started("ackless", 20)) == 20
    with client_of(stack) as client:
        eventually(lambda: not client.exists("unacked", "unacked_index"))
