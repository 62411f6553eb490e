from functools import partial

from bench.contenders import (
    celery,
    celery_with_producer,
    dbos,
    dbos_with_producer,
    dramatiq,
    procrastinate,
    race,
)
from bench.lab import case

STOCK = "bench.jobs.celery"
stock = celery(STOCK)
OURS = "bench.jobs.resilient"


@case
def succeed(lab):
    """jobs that succeed"""
    peers = {
        "Celery with acks_late, recording nothing": (stock, 2 if lab.options.broker == "redis" else 1),
        "DBOS": (dbos(64), 2),
        "Procrastinate": (procrastinate, 2),
    }
    return race(lab, "succeed", 8000, peers)


@case
def pools(lab):
    """jobs that succeed, on two workers that need no child processes"""
    ours = {
        "two solo workers": celery(OURS, pool="solo", workers=2, concurrency=1),
        "two threads workers, 8 jobs at once in each": celery(OURS, pool="threads", workers=2, concurrency=8),
    }
    return race(lab, "succeed", 15_000, {"Dramatiq": (dramatiq, 1.25)}, ours)


@case
def tracked(lab):
    """jobs of a TrackedTask that succeed"""
    ours = {"with acks_late": celery(OURS, task="tracked_late"), "without": celery(OURS, task="tracked")}
    return race(lab, "succeed", 5000, {"Celery with acks_late": (stock, 1.25)}, ours)


@case
def produced(lab):
    """jobs from a running producer, with results stored in Redis"""
    peers = {"Celery with the same": (celery_with_producer(STOCK), 1), "DBOS": (dbos_with_producer, 2)}
    return race(lab, "succeed", 3000, peers, {"celery-resilient": celery_with_producer(OURS)})


@case
def retry(lab):
    """jobs that fail twice with no wait"""
    return race(lab, "retry", 1500, {"Dramatiq": (dramatiq, 1), "Celery with autoretry_for": (stock, None)})


@case
def die(lab):
    """jobs that die and are recorded"""
    return race(lab, "die", 1500, {"Celery with an on_failure row": (stock, 6), "DBOS": (dbos(64), None)})


@case
def steps(lab):
    """jobs of 10 saved steps"""
    on = partial(celery, OURS)
    ours = {
        "two gevent workers, 8 jobs at once in each": on(pool="gevent", workers=2, concurrency=8),
        "two threads workers, 8 jobs at once in each": on(pool="threads", workers=2, concurrency=8),
        "two prefork children, 1 job at once in each": on(),
    }
    # DBOS is fastest here at 4 to 32 workflows a process.
    peers = {"DBOS, 8 workflows at once in each of two": (dbos(8), 3)}
    return race(lab, "steps", 2000, peers, ours, {name: 6 for name in ours if "prefork" not in name})
