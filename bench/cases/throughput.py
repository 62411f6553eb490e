from functools import partial

from bench.contenders import celery, dbos, dramatiq, race
from bench.lab import case

STOCK = "bench.jobs.celery"
stock = celery(STOCK)
OTHERS = {"Dramatiq": (dramatiq, None), "DBOS": (dbos(64), None)}


@case
def succeed(lab):
    """jobs that succeed"""
    peers = {
        "Celery with acks_late, recording nothing": (stock, 0.8),
        "Celery with django-celery-results": (celery(STOCK, backend="django-db"), 3),
    }
    return race(lab, "succeed", 8000, peers | OTHERS)


@case
def retry(lab):
    """jobs that fail twice with no wait"""
    return race(lab, "retry", 1500, {"Celery with autoretry_for": (stock, 2)} | OTHERS)


@case
def die(lab):
    """jobs that die and are recorded"""
    return race(lab, "die", 1500, {"Celery with an on_failure row": (stock, 2.5)} | OTHERS)


@case
def steps(lab):
    """jobs of 10 saved steps"""
    on = partial(celery, "bench.jobs.resilient")
    ours = {
        "two gevent workers, 8 jobs at once in each": on(pool="gevent", workers=2, concurrency=8),
        "two threads workers, 8 jobs at once in each": on(pool="threads", workers=2, concurrency=8),
        "two prefork children, 1 job at once in each": on(),
    }
    # DBOS is fastest here at 4 to 32 workflows a process.
    return race(lab, "steps", 2000, {"DBOS, 8 workflows at once in each of two": (dbos(8), 3)}, ours)
