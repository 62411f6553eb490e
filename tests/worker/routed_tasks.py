from celery import shared_task

from celery_resilient import Policy, ResilientTask, TrackedTask
from tests.project.journal import note


@shared_task(base=ResilientTask, name="routed.resilient", policy=Policy("routed", delay=0.1, jitter="none"))
def resilient(name, failures=0):
    if note(name) <= failures:
        raise ConnectionError


@shared_task(base=TrackedTask, name="routed.tracked")
def tracked(name):
    note(name)


@shared_task(name="routed.plain")
def plain(name, then=None):
    note(name)
    if then:
        resilient.delay(then)
