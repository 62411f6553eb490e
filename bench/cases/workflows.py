"""A parent that fans out to children, timed from its start until it has all their results."""

import time
from functools import partial

import psutil

from bench.contenders import race, send_from_module
from bench.jobs import marks, resilient
from bench.lab import Figure, case, start_worker
from tests.support.stack import eventually

_WARM_UP = 51


def _seconds_of(count, send):
    send(count)
    return eventually(lambda: marks.read(f"fan-out-{count}"), timeout=120 + count / 10)[0]


def _ours(lab, _job, count):
    with lab.stack(resilient) as stack:
        start_worker(stack)
        _seconds_of(_WARM_UP, resilient.fan_out.delay)
        return count / _seconds_of(count, resilient.fan_out.delay)


def _dbos(job, lab, _job, count):
    with lab.stack() as stack:
        env = {"WORKFLOWS_AT_ONCE": "64", "JOB": job}
        send = partial(send_from_module, stack, "bench.jobs.dbos", job, env=env)
        send(_WARM_UP)  # It also creates DBOS's tables.
        for _ in range(2):
            stack.start("-m", "bench.jobs.dbos", env=env)
        _seconds_of(_WARM_UP, lambda _: None)
        return count / _seconds_of(count, send)


@case
def fan_out(lab):
    """one parent with 1,000 children, from its start until it has their results"""
    peers = {
        "DBOS, children through a queue": (partial(_dbos, "fan_out_by_queue"), 2),
        "DBOS, children in the parent's process": (partial(_dbos, "fan_out_in_process"), 2),
    }
    return race(lab, "fan_out", 1000, peers, {"celery-resilient": _ours})


@case
def large_map(lab):
    """the workers' memory during a map of 100,000 children"""
    with lab.stack(resilient) as stack:
        worker = psutil.Process(start_worker(stack).pid)
        small, _ = _peaks(worker, lab.size(10_000))
        large, seconds = _peaks(worker, count := lab.size(100_000))
    yield Figure("children a second", count / seconds, "jobs/s")
    for name, before, after in zip(
        ("the main process", "the largest pool process"), small, large, strict=True
    ):
        detail = f"{before:.0f} MB at its peak with a tenth of the children, {after:.0f} MB with all"
        yield Figure(f"growth of {name}", after / before, "times", at_most=1.15, detail=detail)


def _peaks(worker, count):
    """The most megabytes that the worker's main process, and any of its pool, had during a map."""
    peaks, give_up = [0, 0], time.monotonic() + 120 + count / 10
    resilient.fan_out.delay(count)
    while not (seconds := marks.read(f"fan-out-{count}")):
        if time.monotonic() > give_up:
            raise SystemExit(f"only {marks.count():,} children ran")
        pool = max((each.memory_info().rss for each in worker.children()), default=0)
        peaks = [max(pair) for pair in zip(peaks, (worker.memory_info().rss, pool), strict=True)]
        time.sleep(0.05)
    return [peak / 2**20 for peak in peaks], seconds[0]
