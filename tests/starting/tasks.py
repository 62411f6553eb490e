from copy import copy

from celery import shared_task
from django.contrib.auth.models import Group

from celery_resilient import Breaker, Policy, ResilientTask, TrackedTask

STEADY = Policy("starting-steady", max_attempts=5, delay=10, jitter="none")
GUARDED = Policy("starting-guarded", breaker=Breaker(failures=1, cooldown=600))

calls = []
"""Each call's value, attempt and idempotency key."""
script = {}
"""For a value: the errors to raise and the functions to call, one on each of its next calls."""


def act(self, value, password=None):
    calls.append((value, self.attempt, self.idempotency_key))
    if not script.get(value):
        return value
    action = script[value].pop(0)
    if isinstance(action, Exception):
        raise copy(action)
    return action()


def values():
    return [value for value, *_ in calls]


def variant(name, **options):
    return shared_task(name=f"starting.{name}", bind=True, **{"base": ResilientTask} | options)(act)


steady = variant("steady", policy=STEADY, key=lambda value, password=None: f"order-{value}")
guarded = variant("guarded", policy=GUARDED)
tenanted = variant("tenanted", policy=GUARDED, partition=lambda value: f"tenant-{value}")
tracked = variant(
    "tracked", base=TrackedTask, autoretry_for=(KeyError,), max_retries=1, default_retry_delay=7
)
untracked = variant("untracked", tracked=False)


def write(name, then=None):
    def action():
        Group.objects.create(name=name)
        if then:
            raise copy(then)

    return action


def written():
    return sorted(Group.objects.values_list("name", flat=True))
