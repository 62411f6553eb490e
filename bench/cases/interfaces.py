import statistics
import time
from datetime import timedelta
from functools import partial
from secrets import token_hex

from celery import group
from django.db import connection, transaction
from django.utils import timezone

from bench import history
from bench.contenders import celery, race
from bench.jobs import celery as stock
from bench.jobs import marks, resilient
from bench.lab import Figure, case, run_command, seconds_of, start_worker, warm_worker
from tests.support.stack import eventually

COMMANDS = (
    "list letters",
    "list groups",
    "list jobs --state waiting",
    "scheduled",
    "show order-500",
    "health",
    "policies",
    "audit",
    "replay --task shop.rare --dry-run",
    "discard --task shop.rare --dry-run",
    "cancel --task shop.rare --dry-run",
    "erase order-500 --dry-run",
)


@case
def starting(lab):
    """the caller's time to start a job, over that of Celery's `delay`"""
    later = timezone.now() + timedelta(days=1)
    task = resilient.succeed
    ways = {
        "delay": task.delay,
        "now": task.now,
        "at": partial(task.at, later),
        "delay_on_commit": transaction.atomic()(task.delay_on_commit),
    }
    with lab.stack(resilient, stock):
        for size, padding, repeat in (("small", "", 300), ("1 MB", token_hex(500_000), 15)):
            for name, start in ways.items():
                theirs, own = (
                    seconds_of(partial(way, 0, padding), repeat) for way in (stock.succeed.delay, start)
                )
                yield Figure(
                    f"{name}, {size} arguments",
                    own / theirs,
                    "times",
                    detail=f"{1000 * own:.2f} ms",
                    at_most=4 if (name, size) == ("delay", "small") else None,
                )
        theirs, own = (
            seconds_of(partial(_send_group, each, lab.size(10_000)), 3) for each in (stock.succeed, task)
        )
        yield Figure("a group of 10,000", own / theirs, "times", at_most=1, detail=f"{own:.2f} s")


@case
def latency(lab):
    """from `delay` to the body on an idle worker"""
    medians = []
    for jobs in (stock, resilient):
        with lab.stack(jobs) as stack:
            warm_worker(stack, jobs)
            for _ in range(count := lab.size(200)):
                time.sleep(0.03)
                jobs.punctual.delay(time.time())
            eventually(lambda count=count: marks.count() == 200 + count)
            medians.append(1000 * statistics.median(marks.read()[:count]))
    yield Figure(
        "median, more than Celery's", medians[1] - medians[0], "ms", at_most=3, detail=f"{medians[1]:.1f} ms"
    )


@case
def long_jobs(lab):
    """one job of many steps, and chunks, at two sizes"""
    with lab.stack(resilient) as stack:
        start_worker(stack)
        _seconds_until_marked(partial(resilient.succeed.delay, 0), 1)
        for count in (lab.size(1000), lab.size(10_000)):
            took = _seconds_until_marked(partial(resilient.steps.delay, 0, count), 1)
            yield Figure(f"a job of {count:,} steps", 1000 * took / count, "ms a step")
        for count in (lab.size(1000), lab.size(10_000)):
            chunks = resilient.succeed.chunks([(number,) for number in range(count)], 100)
            took = _seconds_until_marked(chunks.apply_async, count)
            yield Figure(f"{count:,} items in chunks of 100", 1000 * took / count, "ms an item")


@case
def large_arguments(lab):
    """jobs that succeed, with 1 MB of random arguments"""
    contender = partial(celery, arguments=(token_hex(500_000),))
    peers = {"Celery with acks_late": (contender("bench.jobs.celery"), None)}
    return race(lab, "succeed", 150, peers, {"celery-resilient": contender("bench.jobs.resilient")})


@case
def gevent(lab):
    """jobs that wait 0.1 s on the network, in a gevent pool of 500"""
    contender = partial(celery, pool="gevent", concurrency=500)
    peers = {"Celery with acks_late": (contender("bench.jobs.celery"), None)}
    return race(lab, "wait_on_network", 4000, peers, {"celery-resilient": contender("bench.jobs.resilient")})


@case(default=False)
def commands(lab):
    """commands at 1,000,000 letters on PostgreSQL, against 1,000"""
    took = []
    for size in (1000, lab.size(1_000_000)):
        with lab.stack():
            history.write(connection, size)
            took.append({command: seconds_of(partial(run_command, command)) for command in COMMANDS})
    for command, large in took[1].items():
        yield Figure(command, large / took[0][command], "times", detail=f"{1000 * large:.0f} ms")


def _send_group(task, count):
    group(task.s(number) for number in range(count)).delay()


def _seconds_until_marked(start, count):
    before, began = marks.count(), time.time()
    start()
    eventually(lambda: marks.count() >= before + count, timeout=300)
    return marks.read()[-1] - began
