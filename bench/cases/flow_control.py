import time

from bench import seeding
from bench.contenders import celery, dbos, race, resilient
from bench.jobs import flow_control as jobs
from bench.jobs import marks
from bench.lab import Figure, case, start_worker
from django_celery_resilient.models import RetryPolicy
from tests.support.stack import eventually

_SAMPLES = 20


def _plain(lab, _job, count):
    return resilient(lab, "succeed", count)


def _beside_plain_and_dbos(lab, job, dbos_queue):
    peers = {"plain jobs of celery-resilient": (_plain, 0.5), f"DBOS on {dbos_queue}": (_fewer(dbos(64)), 2)}
    return race(lab, job, 3 * jobs.GROUPS, peers, {"celery-resilient": celery(jobs.__name__)})


def _fewer(contender):
    """One job for each group, since DBOS is slow to send them and its rate does not rise with more."""
    return lambda lab, job, count: contender(lab, job, count // 3)


@case
def tenants(lab):
    """jobs of 10,000 tenants, with three slots each"""
    return _beside_plain_and_dbos(lab, "tenants", "a partitioned queue with a concurrency of 3")


@case
def tenant_rates(lab):
    """jobs of 10,000 tenants, with a rate each"""
    return _beside_plain_and_dbos(lab, "tenant_rates", "a partitioned queue with a limiter")


@case
def lines(lab):
    """jobs in 10,000 ordered lines"""
    return _beside_plain_and_dbos(lab, "lines", "a partitioned queue with a concurrency of 1")


@case
def quiet_tenant(lab):
    """the wait of a quiet tenant's job behind another's backlog of 1,000,000"""
    for task, kind in ((jobs.neighbour, "jobs"), (jobs.ordered_neighbour, "ordered jobs")):
        with lab.stack(jobs) as stack:
            queued = {"state": "queued", "waiting_for": None}
            seeding.park(stack.app.tasks[task.name], ("noisy",), lab.size(1_000_000), time.time(), **queued)
            for _ in range(4):
                start_worker(stack, concurrency=1)
            eventually(marks.count, timeout=120)
            yield _waits(task, f"{kind}, the noisy tenant not limited")
            RetryPolicy.objects.update_or_create(name="neighbours", defaults={"tenant_rate": "100/h"})
            time.sleep(2)
            yield _waits(task, f"{kind}, the noisy tenant at its limit")


def _waits(task, what):
    marks.path("quiet").write_bytes(b"")
    for sample in range(1, _SAMPLES + 1):
        task.delay(f"quiet-{sample}", time.time())
        eventually(lambda sample=sample: marks.count("quiet") == sample)
        time.sleep(0.1)
    waits = marks.read("quiet")
    return Figure(what, waits[-1], "s at most", at_most=1, detail=f"median {waits[_SAMPLES // 2]:.3f} s")
