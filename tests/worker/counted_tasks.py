"""Tasks whose numbers of attempts and outcomes are known in advance."""

from celery import shared_task

from celery_resilient import Policy, ResilientTask, step
from tests.project.journal import note, read

QUICK = Policy("counted", max_attempts=3, delay=0.01)


@shared_task(base=ResilientTask, policy=QUICK, key=lambda number: f"order-{number}")
def price(number):
    if not read(f"price {number} is fixed"):
        raise KeyError(number)


@shared_task(base=ResilientTask, policy=QUICK)
def flaky():
    if note("flaky") < 3:
        raise ConnectionError


@shared_task(base=ResilientTask, policy=QUICK)
def dies_in_a_step():
    def charge():
        raise ConnectionError

    step.run("charge", charge)


@shared_task(base=ResilientTask, policy=QUICK)
def polls():
    step.poll("parcel", lambda: False, interval=0.01, max_attempts=3)


@shared_task(base=ResilientTask, policy=QUICK, partition=lambda shop: shop)
def sync(shop):
    pass
