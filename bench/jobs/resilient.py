import time

from celery import shared_task

from bench.jobs import marks
from celery_resilient import Breaker, PermanentError, Policy, ResilientTask, TrackedTask, step

NO_WAIT = Policy("no-wait", delay=0)


@shared_task(base=ResilientTask)
def succeed(number, padding=""):
    marks.mark()


@shared_task(base=TrackedTask)
def tracked(number):
    marks.mark()


@shared_task(base=TrackedTask, acks_late=True)
def tracked_late(number):
    marks.mark()


@shared_task(base=ResilientTask, bind=True, policy=NO_WAIT)
def retry(self, number):
    marks.mark()
    if self.attempt < 3:
        raise ConnectionError("refused")


@shared_task(base=ResilientTask)
def die(number):
    marks.mark()
    raise PermanentError("no such order")


@shared_task(base=ResilientTask)
def steps(number, count=10):
    for index in range(count):
        step.run(f"step-{index}", lambda: {"number": number})
    marks.mark()


@shared_task(base=ResilientTask)
def punctual(due):
    marks.mark(time.time() - due)


@shared_task(base=ResilientTask)
def wait_on_network(number):
    time.sleep(0.1)
    marks.mark()


@shared_task(
    base=ResilientTask,
    policy=Policy("vendor", delay=1, breaker=Breaker(failures=5, cooldown=2, max_cooldown=4)),
    partition=lambda tenant: tenant,
)
def call_vendor(tenant):
    marks.call_vendor(tenant)


@shared_task(base=ResilientTask)
def child(number):
    marks.mark()
    return number


@shared_task(base=ResilientTask)
def fan_out(count):
    began_at = step.run("clock", time.time)
    if step.map("children", (child.s(number) for number in range(count))) != list(range(count)):
        raise PermanentError("the results are wrong")
    marks.mark(time.time() - began_at, name=f"fan-out-{count}")
