"""A backlog on Redis is taken in atomic batches, which keep Kombu's order, window and records."""

import json
import time
from itertools import takewhile

import pytest
import redis as redis_py

from tests.project.journal import read
from tests.support.stack import eventually
from tests.worker import fault_tasks as tasks
from tests.worker.faults import SHORT_LEASE, received, started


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
    assert len(seen) <= 200 + 100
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
        eventually(lambda: all(key.startswith(b"shop:_kombu") for key in client.scan_iter()))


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
        tasks.held_late.delay("window")
    worker = stack.start_worker(*options)
    started("window", 2)
    time.sleep(0.5)  # Time in which to take too many.
    with client_of(stack) as client:
        assert (client.llen("celery"), client.hlen("unacked")) == (20 - window, window)
        worker.process.terminate()
        eventually(lambda: "Warm shutdown" in worker.log)
        tasks.let_go("window")
        worker.process.wait(30)
        assert client.hlen("unacked") == 0
        restored = [json.loads(item) for item in client.lrange("celery", 0, -1)]
    assert len(restored) + len(read("window")) == 20
    assert {message["headers"]["task"] for message in restored} == {"held_late"}


def test_a_batch_outlives_the_worker_that_took_it(open_stack):
    stack = open_stack(tasks, django=SHORT_LEASE)
    results = [tasks.held_late.delay("doomed"), *(tasks.quick.delay("behind") for _ in range(3))]
    worker = stack.start_worker(concurrency=1)
    received(worker, *results)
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


def test_an_envelope_that_ends_a_worker_does_not_end_the_next_nor_lose_its_neighbours(open_stack):
    stack = open_stack(tasks)
    for name in ("left", "broken", "right"):
        tasks.quick.delay(name)
    with client_of(stack) as client:
        message = json.loads(client.lindex("celery", 1))
        message["headers"]["note"] = {"__type__": "unheard of", "__value__": 1}
        client.lset("celery", 1, json.dumps(message))
    stack.start_worker(wait=False).process.wait(60)
    worker = stack.start_worker()
    assert (len(started("left")), len(started("right")), worker.alive) == (1, 1, True)


def test_a_queue_that_needs_no_acks_leaves_no_record(open_stack):
    stack = open_stack(tasks, "tests.worker.ackless_queue")
    for _ in range(20):
        tasks.held_plain.delay("ackless")
    tasks.let_go("ackless")
    stack.start_worker()
    assert len(started("ackless", 20)) == 20
    with client_of(stack) as client:
        eventually(lambda: not client.exists("unacked", "unacked_index"))
