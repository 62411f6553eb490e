import time

from celery import shared_task

from bench.jobs import marks
from celery_resilient import Debounce, Policy, ResilientTask

GROUPS = 10_000


def group_of(number):
    return number % GROUPS


@shared_task(base=ResilientTask, policy=Policy("tenants", tenant_concurrency=3), tenant_of=group_of)
def tenants(number):
    marks.mark()


@shared_task(base=ResilientTask, policy=Policy("tenant-rates", tenant_rate="100/m"), tenant_of=group_of)
def tenant_rates(number):
    marks.mark()


@shared_task(base=ResilientTask, policy=Policy("lines"), ordered_by=group_of)
def lines(number):
    marks.mark()


@shared_task(base=ResilientTask, policy=Policy("neighbours"), tenant_of="tenant")
def neighbour(tenant, sent_at=None):
    _note(sent_at)


@shared_task(base=ResilientTask, policy=Policy("neighbours"), tenant_of="tenant", ordered_by="tenant")
def ordered_neighbour(tenant, sent_at=None):
    _note(sent_at)


@shared_task(base=ResilientTask, unique=True)
def unique(number):
    marks.mark()


@shared_task(base=ResilientTask, unique=Debounce(600))
def debounced(number):
    marks.mark()


def _note(sent_at):
    if sent_at:
        marks.mark(time.time() - sent_at, name="quiet")
    else:
        marks.mark()
