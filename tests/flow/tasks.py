"""Tasks for the test kit, which note their starts on its clock. Tests set their limits as the admin would."""

from typing import NamedTuple

from celery import shared_task

from celery_resilient import Breaker, Policy, ResilientTask, step
from celery_resilient.core import clock
from django_celery_resilient.models import RetryPolicy

HOOKS = Policy("flow-hooks", delay=10, jitter="none", breaker=Breaker(failures=3))


class Start(NamedTuple):
    name: str
    at: float


starts = []
errors = {}
"""For a name, what its next attempts raise."""


def limit(**fields):
    RetryPolicy.objects.update_or_create(name=HOOKS.name, defaults=fields)


def names():
    return [start.name for start in starts]


def _run(name):
    starts.append(Start(name, clock.now()))
    if errors.get(name):
        raise errors[name].pop(0)


@shared_task(base=ResilientTask, policy=HOOKS)
def call(name):
    _run(name)


@shared_task(base=ResilientTask, policy=HOOKS, tenant_of="shop", partition="shop")
def notify(shop, name):
    _run(name)


@shared_task(base=ResilientTask, policy=HOOKS, tenant_of="shop")
def export(shop, name):
    _run(name)


@shared_task(base=ResilientTask, policy=HOOKS, tenant_of="shop", ordered_by="endpoint", partition="endpoint")
def deliver(endpoint, name, shop="shop"):
    _run(name)


@shared_task(base=ResilientTask, policy=HOOKS, ordered_by=lambda endpoint, name: endpoint.lower())
def nap(endpoint, name):
    step.run("before", lambda: _run(f"{name} sleeps"))
    step.delay("nap", 60)
    _run(name)
