import time

from bench import seeding
from bench.jobs import celery as stock
from bench.jobs import marks, resilient
from bench.lab import Figure, case, megabytes_of, start_worker
from django_celery_resilient.models import DeadLetter, Job
from tests.support.stack import eventually


@case
def outage(lab):
    """1,000 jobs and a service that is down for 30 s"""
    count = lab.size(1000)
    with lab.stack(resilient) as stack:
        yield Figure("calls that reach the dead service", _ride_out(stack, resilient, count), at_most=30)
        back = time.time()
        eventually(lambda: marks.count() >= count, timeout=120)
        yield Figure(
            "jobs finished",
            marks.count(),
            at_least=count,
            detail=f"{time.time() - back:.0f} s after its return",
        )
        yield Figure("dead letters", DeadLetter.objects.count(), at_most=0)
    with lab.stack(stock) as stack:
        yield Figure("calls from Celery with retry_backoff", _ride_out(stack, stock, count))


@case
def partitions(lab):
    """a healthy partition beside 100,000 held jobs"""
    held = lab.size(100_000)
    with lab.stack(resilient) as stack:
        worker = start_worker(stack)
        _rate(["healthy"] * 500)
        alone, before = _rate(["healthy"] * 2000), megabytes_of(worker.pid)
        spread = _rate([f"tenant-{number}" for number in range(lab.size(10_000))])
        marks.path("outage-sick").touch()
        seeding.park(resilient.call_vendor, ("sick",), held, time.time())
        eventually(lambda: Job.objects.filter(state="held").exists())
        meanwhile = _rate(["healthy"] * 2000)
        while Job.objects.filter(state="held").count() < held - 10:
            time.sleep(2)
        yield Figure("its rate while they are being held, over its rate alone", meanwhile / alone, "times")
        yield Figure(
            "its rate once they are held, over its rate alone", _rate(["healthy"] * 2000) / alone, "times"
        )
        yield Figure("growth of the worker's memory", megabytes_of(worker.pid) - before, "MB", at_most=10)
        yield Figure("rate over 10,000 partitions, over that of one", spread / alone, "times")


def _ride_out(stack, jobs, count):
    marks.path("outage-acme").touch()
    for _ in range(count):
        jobs.call_vendor.delay("acme")
    start_worker(stack)
    eventually(lambda: marks.count("refused"), timeout=60)
    time.sleep(30)
    marks.path("outage-acme").unlink()
    return marks.count("refused")


def _rate(tenants):
    before, start = marks.count(), time.time()
    for tenant in tenants:
        resilient.call_vendor.delay(tenant)
    eventually(lambda: marks.count() >= before + len(tenants), timeout=300)
    return len(tenants) / (time.time() - start)
