from bench.contenders import celery, dbos, dramatiq, race
from bench.lab import case

STOCK = "bench.jobs.celery"
stock = celery(STOCK)
OTHERS = {"Dramatiq": (dramatiq, None), "DBOS": (dbos, None)}


@case
def succeed(lab):
    """jobs that succeed"""
    peers = {
        "Celery with acks_late, recording nothing": (stock, 0.8),
        "Celery with django-celery-results": (celery(STOCK, backend="django-db"), 3),
    }
    return race(lab, "succeed", 4000, peers | OTHERS)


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
    return race(lab, "steps", 1000, {"DBOS": (dbos, 3)})
