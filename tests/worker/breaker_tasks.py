from celery import shared_task

from celery_resilient import Breaker, Policy, ResilientTask
from tests.project.journal import note, read

# The delay lets three jobs open the breaker before the first of them has its last attempt.
VENDOR = Policy(
    "supplier",
    max_attempts=2,
    delay=0.3,
    jitter="none",
    breaker=Breaker(failures=3, cooldown=0.3, max_cooldown=0.6),
)


@shared_task(base=ResilientTask, policy=VENDOR, partition=lambda tenant, number: tenant)
def call_vendor(tenant, number):
    if tenant == "sick" and not read("vendor is back"):
        note("refused", number=number)
        raise ConnectionRefusedError
    note(f"served {tenant}", number=number)


@shared_task(base=ResilientTask, policy=VENDOR, partition=lambda: "buggy")
def send_nonsense():
    raise KeyError("sku")
