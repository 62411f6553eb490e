import asyncio
import time
from contextlib import suppress

from celery import shared_task
from celery.exceptions import Ignore, Reject

from celery_resilient import PermanentError, Policy, ResilientTask, TrackedTask, TransientError, Verdict
from tests.project.journal import note

QUICK = Policy("quick", max_attempts=3, delay=0.3, jitter="none")
INSTANT = Policy("instant", max_attempts=3, delay=0)


@shared_task(base=ResilientTask, bind=True, policy=QUICK, key=lambda name, failures: f"order-{name}")
def flaky(self, name, failures):
    runs = note(name, attempt=self.attempt, retries=self.request.retries, key=self.idempotency_key)
    if runs <= failures:
        raise ConnectionError("the line is down")
    return runs


@shared_task(base=ResilientTask, bind=True, policy=INSTANT)
def flaky_with_no_wait(self, name, failures, items):
    items.append("changed")
    if note(name, attempt=self.attempt, items=items) <= failures:
        raise TransientError("not yet")
    return "done"


@shared_task(base=ResilientTask, bind=True, policy=QUICK)
def buggy_once(self, name):
    if note(name, key=self.idempotency_key, attempt=self.attempt) == 1:
        raise KeyError("sku")
    return "fixed"


@shared_task(base=ResilientTask, policy=Policy("stubborn", timeout=1, max_attempts=2, delay=0))
def stubborn(name):
    note(name)
    while True:
        with suppress(Exception):
            time.sleep(0.01)


@shared_task(base=ResilientTask, policy=Policy("deaf", timeout=0.2, on_timeout="dead_letter"))
def deaf(name):
    note(name)
    while True:
        with suppress(BaseException):
            time.sleep(60)


@shared_task(base=ResilientTask, policy=Policy("tunable", max_attempts=2, delay=0.05))
def always_down(name):
    note(name)
    raise ConnectionError


@shared_task(
    base=ResilientTask, policy=Policy("hurried", deadline=1, backoff="fixed", delay=0.3, max_attempts=99)
)
def hurried():
    raise ConnectionError


@shared_task(base=ResilientTask, bind=True, policy=QUICK)
def polite(self, name):
    runs = note(name, attempt=self.attempt)
    if runs == 1:
        self.snooze(0.3)
    if runs == 2:
        self.retry_later("the stock is not in yet")
    return runs


@shared_task(base=ResilientTask, bind=True, policy=QUICK)
async def asynchronous(self, name):
    task_id = await asyncio.to_thread(lambda: self.request.id)
    if note(name, task_id=task_id) == 1:
        raise TransientError
    return "awaited"


@shared_task(base=ResilientTask, bind=True)
async def drowsy(self, name):
    if note(name) == 1:
        await asyncio.sleep(1.1)  # Long enough for the cached policies to go stale.
        self.snooze(0)


class Picky(ResilientTask):
    policy = QUICK

    def classify(self, error):
        return Verdict.TRANSIENT if isinstance(error, LookupError) else None


@shared_task(base=Picky)
def picky(name):
    if note(name) == 1:
        raise KeyError
    raise PermanentError("no such customer")


@shared_task(base=ResilientTask, bind=True, policy=QUICK, max_retries=2)
def retries_itself(self, name, number):
    note(name, number=number, retries=self.request.retries)
    raise self.retry(args=(name, number + 1), exc=ConnectionError("again"), countdown=0.1)


@shared_task(base=TrackedTask, autoretry_for=(KeyError,), max_retries=1, default_retry_delay=0.1)
def retries_automatically(name):
    note(name)
    raise KeyError(name)


@shared_task(base=TrackedTask, throws=(ValueError,))
def tracked(name, how):
    runs = note(name)
    if how == "requeue" and runs > 1:
        return runs
    raise {
        "transient": ConnectionError(),
        "expected": ValueError(),
        "ignore": Ignore(),
        "reject": Reject("no", requeue=False),
        "requeue": Reject("later", requeue=True),
    }[how]
