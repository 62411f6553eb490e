import itertools
import time

from django.db import connection

from bench.jobs import marks, resilient
from bench.lab import Figure, case, megabytes_of, start_worker
from django_celery_resilient.models import Attempt, DeadLetter, Job, RetryPolicy, Step

SAMPLES = 6
A_SECOND = 10


@case(default=False)
def soak(lab):
    """an hour of mixed jobs on PostgreSQL, with finished ones kept for a minute"""
    seconds = lab.size(3600)
    with lab.stack(resilient) as stack:
        for name in ("default", "no-wait"):
            RetryPolicy.objects.create(name=name, keep_succeeded=60)
        worker, start, numbers = start_worker(stack), time.monotonic(), itertools.count()
        for sample in range(1, SAMPLES + 1):
            while (elapsed := time.monotonic() - start) < seconds * sample / SAMPLES:
                number = next(numbers)
                _send(number)
                time.sleep(max(number / A_SECOND - elapsed, 0))
            yield Figure(
                f"memory after {elapsed / 60:.0f} min", megabytes_of(worker.pid), "MB", detail=_sizes()
            )


def _send(number):
    task = (resilient.succeed, resilient.retry, resilient.steps, resilient.succeed)[number % 4]
    (resilient.die if number % 1000 == 0 else task).apply_async(
        (number,), countdown=2 if number % 5 == 0 else None
    )


def _sizes():
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT count(*) - 1, pg_database_size(current_database()) / 1048576 "
            "FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'"
        )
        connections, megabytes = cursor.fetchone()
    rows = ", ".join(
        f"{model.objects.count():,} {model.__name__}" for model in (Job, Attempt, Step, DeadLetter)
    )
    return f"{marks.count():,} runs; {connections} connections; {megabytes} MB on disk; rows: {rows}"
