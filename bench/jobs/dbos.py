"""DBOS on PostgreSQL. Run as a module, it sends jobs, or with no arguments works on them."""

import os
import sys
import threading
import time
from collections import Counter

from dbos import DBOS, SetEnqueueOptions

from bench.jobs import marks
from tests.project import config

tries = Counter()
queues = []

_GROUPS = 10_000
_PARTITIONED = {
    "tenants": {"partition_concurrency": 3},
    "tenant_rates": {"partition_limiter": {"limit": 100, "period": 60}},
    "lines": {"partition_concurrency": 1},
}


@DBOS.workflow()
def succeed(number):
    marks.mark()


@DBOS.step(retries_allowed=True, interval_seconds=0, durable_retries=True)
def flaky(number):
    marks.mark()
    tries[number] += 1
    if tries[number] < 3:
        raise ConnectionError("refused")


@DBOS.workflow()
def retry(number):
    flaky(number)


@DBOS.workflow()
def die(number):
    marks.mark()
    raise ValueError("no such order")


@DBOS.step()
def one_step(number):
    return {"number": number}


@DBOS.workflow()
def steps(number):
    for _ in range(10):
        one_step(number)
    marks.mark()


@DBOS.workflow()
def child(number):
    marks.mark()
    return number


@DBOS.step()
def clock():
    return time.time()


def _fan_out(count, start):
    began_at = clock()
    handles = [start(child, number) for number in range(count)]
    if [handle.get_result(polling_interval_sec=0.02) for handle in handles] != list(range(count)):
        raise ValueError("the results are wrong")
    marks.mark(time.time() - began_at, name=f"fan-out-{count}")


@DBOS.workflow()
def fan_out_by_queue(count):
    _fan_out(count, queues[0].enqueue)


@DBOS.workflow()
def fan_out_in_process(count):
    _fan_out(count, DBOS.start_workflow)


def main(job=None, count=0):
    url = "postgresql://{USER}@{HOST}:{PORT}/{NAME}".format(**config.read()["django"]["DATABASES"]["default"])
    DBOS(
        config={
            "name": "bench",
            "system_database_url": url,
            "application_version": "1",
            "executor_id": str(os.getpid()),
            "log_level": "WARNING",
        }
    )
    if job:
        DBOS.listen_queues([])
    DBOS.launch()
    # With its default of one poll a second, a bounded worker would mostly idle.
    at_once = int(os.environ["WORKFLOWS_AT_ONCE"])
    limits = _PARTITIONED.get(os.environ.get("JOB"), {})
    queue = DBOS.register_queue("jobs", worker_concurrency=at_once, polling_interval_sec=0.02, **limits)
    queues.append(queue)
    if not job:
        threading.Event().wait()
    # A fan-out is one job, whose argument is its size.
    for number in [int(count)] if job.startswith("fan_out") else range(int(count)):
        with SetEnqueueOptions(queue_partition_key=str(number % _GROUPS) if limits else None):
            queue.enqueue(succeed if limits else globals()[job], number)
    DBOS.destroy()


if __name__ == "__main__":
    main(*sys.argv[1:])
