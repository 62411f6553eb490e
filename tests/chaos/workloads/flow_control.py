"""Jobs under each of the four limits, and ordered jobs. No limit may be exceeded, and no order broken."""

import random
import time
from collections import defaultdict
from functools import partial
from itertools import pairwise

from celery import shared_task

from celery_resilient import Policy, ResilientTask
from tests.chaos.check import Row
from tests.chaos.record import fails_as_planned, running

WORKLOAD = "flow_control"
SLOTS, TENANT_SLOTS, STARTS, TENANT_STARTS, PERIOD = 3, 2, 24, 10, 4
_OPTIONS = {"base": ResilientTask, "tenant_of": "tenant", "ignore_result": True}
_QUICK_RETRIES = {"delay": 0, "max_crashes": 10}


@shared_task(
    name="chaos.slots",
    policy=Policy("chaos-slots", max_concurrency=SLOTS, tenant_concurrency=TENANT_SLOTS, **_QUICK_RETRIES),
    **_OPTIONS,
)
def slots(tenant, number, seconds=0.05, failures=0):
    _work("slots", tenant, number, seconds, failures)


@shared_task(
    name="chaos.rates",
    policy=Policy(
        "chaos-rates",
        max_rate=f"{STARTS}/{PERIOD}s",
        tenant_rate=f"{TENANT_STARTS}/{PERIOD}s",
        **_QUICK_RETRIES,
    ),
    **_OPTIONS,
)
def rates(tenant, number, seconds=0, failures=0):
    _work("rates", tenant, number, seconds, failures)


@shared_task(
    name="chaos.lines",
    policy=Policy("chaos-lines", delay=0.05, max_crashes=10),
    ordered_by="tenant",
    **_OPTIONS,
)
def lines(tenant, number, seconds=0.01, failures=0):
    _work("lines", tenant, number, seconds, failures)


def _work(kind, tenant, number, seconds, failures):
    with running(WORKLOAD, f"{kind}-{number}", kind=kind, tenant=tenant, number=number):
        time.sleep(seconds)
        if fails_as_planned(f"{kind}-{number}", failures):
            raise ConnectionError("a planned failure")


def _plan(seed, jobs):
    """Each job's task, tenant and failures. Tenant 0 is the noisy one."""
    chance = random.Random(seed)
    tasks = chance.choices([slots, lines, rates], [3, 3, 2], k=jobs)
    return [(task, chance.choice((0, 0, 0, 1, 2, 3)), int(chance.random() < 0.15)) for task in tasks]


def sends(seed, jobs):
    """In bursts, so that each limit has a backlog."""
    calls = [
        partial(task.delay, tenant, number, failures=failures)
        for number, (task, tenant, failures) in enumerate(_plan(seed, jobs))
    ]
    return [partial(_send_all, calls[start : start + 50]) for start in range(0, jobs, 50)]


def _send_all(calls):
    for call in calls:
        call()


def most_at_once(runs, witness):
    changes = sorted(change for run in runs for change in ((run.start, 1), (witness.end_of(run), -1)))
    running_now = most = 0
    for _, change in changes:
        running_now += change
        most = max(most, running_now)
    return most


def most_in_a_period(runs):
    return max(
        (sum(first.start <= run.start <= first.start + PERIOD for run in runs) for first in runs), default=0
    )


def grouped(runs):
    """The runs of each kind, and those of each kind and tenant."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.notes["kind"], None].append(run)
        groups[run.notes["kind"], run.notes["tenant"]].append(run)
    return groups


def faults(runs, witness):
    exceeded, disordered = [], []
    for (kind, tenant), own in grouped(runs).items():
        if kind == "slots" and most_at_once(own, witness) > (SLOTS if tenant is None else TENANT_SLOTS):
            exceeded.append(f"slots of {tenant}")
        if kind == "rates" and most_in_a_period(own) > (STARTS if tenant is None else TENANT_STARTS):
            exceeded.append(f"rate of {tenant}")
        if kind == "lines" and tenant is not None:
            disordered += [
                later.job for earlier, later in pairwise(own) if not _follows(earlier, later, witness)
            ]
    return [Row("limits exceeded", exceeded, is_fault=True), Row("out of order", disordered, is_fault=True)]


def _follows(earlier, later, witness):
    """A run follows another run of the same job, or the success of an earlier job."""
    is_next = earlier.notes["number"] < later.notes["number"] and earlier.value is not None
    return (is_next or earlier.job == later.job) and not witness.overlap(earlier, later)


def check(evidence):
    done = {run.notes["number"] for run in evidence.runs if run.value is not None}
    yield Row("lost", sorted(set(range(evidence.jobs)) - done), is_fault=True)
    own = grouped(evidence.runs)
    reached = [("slots", most_at_once(own["slots", None], evidence.witness), SLOTS)]
    reached += [("tenant's slots", most_at_once(own["slots", 0], evidence.witness), TENANT_SLOTS)]
    reached += [("rate", most_in_a_period(own["rates", None]), STARTS)]
    reached += [("tenant's rate", most_in_a_period(own["rates", 0]), TENANT_STARTS)]
    yield Row("of four limits, reached", [name for name, most, limit in reached if most == limit])
    yield from faults(evidence.runs, evidence.witness)
