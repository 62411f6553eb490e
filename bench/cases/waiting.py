import random
import statistics
import time
from datetime import UTC, datetime

from django.db import connection

from bench import seeding
from bench.jobs import celery as stock
from bench.jobs import marks, resilient
from bench.lab import Figure, case, megabytes_of, start_worker, warm_worker
from django_celery_resilient.models import Job
from tests.support.stack import eventually

A_DAY = 86400


@case
def waiting(lab):
    """100,000 jobs sent with a countdown of a day"""
    count = lab.size(100_000)
    own = _growth(lab, resilient, count)
    yield Figure("growth of the worker's memory", own, "MB", at_most=10)
    yield Figure(
        "the same for Celery's ETA, with a tenth of the jobs", _growth(lab, stock, count // 10), "MB"
    )


@case
def lateness(lab):
    """how late a due job starts on an idle worker"""
    draw, count = random.Random(1), lab.size(300)
    with lab.stack(resilient) as stack:
        warm_worker(stack, resilient)
        before = marks.count()
        for number in range(count):
            due = time.time() + draw.uniform(0.01, 3)
            when = datetime.fromtimestamp(due, UTC)
            if number % 2:
                resilient.punctual.at(when, due)
            else:
                resilient.punctual.apply_async((due,), eta=when)
            time.sleep(draw.uniform(0, 0.2))
        eventually(lambda: marks.count() == before + count)
        late = [1000 * seconds for seconds in marks.read()[:count]]
    yield Figure("median", statistics.median(late), "ms")
    yield Figure("99th percentile", late[int(0.99 * count) - 1], "ms", at_most=250)
    yield Figure("early jobs", sum(each < 0 for each in late), at_most=0)


@case
def idle(lab):
    """queries of a worker that has nothing to do"""
    if lab.options.database != "postgres":
        return
    with lab.stack(resilient, django={"CELERY_RESILIENT_LEASE": 20}) as stack:
        with connection.cursor() as cursor:
            cursor.execute(f"ALTER DATABASE {connection.settings_dict['NAME']} SET log_statement = 'all'")
        warm_worker(stack, resilient)
        time.sleep(22)  # For its first lease a worker does not look for dead ones.
        before, seconds = _statements_logged(lab), 20
        time.sleep(seconds)
        yield Figure("statements", (_statements_logged(lab) - before) / seconds, "a second", at_most=3)


@case(default=False)
def million(lab):
    """due jobs beside a million that wait, with one worker and with eight"""
    count = lab.size(10_000)
    for backlog, workers in ((0, 1), (lab.size(1_000_000), 1), (0, 8)):
        with lab.stack(resilient) as stack:
            seeding.park(resilient.succeed, (0,), backlog, time.time() + A_DAY)
            for _ in range(workers):
                start_worker(stack, concurrency=2 if workers == 1 else 1)
            time.sleep(3 + 2 * workers)
            seeding.park(resilient.succeed, (0,), count, time.time() + 5)
            eventually(lambda: marks.count() >= count, timeout=300)
            eventually(lambda: Job.objects.filter(state="succeeded").count() == count)
            times = marks.read()
            what = f"{backlog:,} waiting, {workers} worker(s)"
            yield Figure(
                what, count / (times[-1] - times[0]), "jobs/s", detail=f"{len(times) - count} extra runs"
            )


def _statements_logged(lab):
    log = lab.database.log.read_text()
    return log.count("LOG:  statement:") + log.count("LOG:  execute")


def _growth(lab, jobs, count):
    with lab.stack(jobs) as stack:
        worker = warm_worker(stack, jobs)
        before = megabytes_of(worker.pid)
        with stack.app.producer_or_acquire() as producer:
            for number in range(count):
                jobs.succeed.apply_async((number,), countdown=A_DAY, producer=producer)
        jobs.succeed.delay(0)
        eventually(lambda: marks.count() == 201, timeout=900)
        return megabytes_of(worker.pid) - before
