"""Jobs under each of the four limits, and ordered jobs. No limit may be exceeded, and no order broken.

After the kills each limit gets a backlog, which must reach it and use nine tenths of it.
"""

import random
import time
from collections import defaultdict
from functools import partial
from itertools import pairwise

from celery import shared_task
from django.db import transaction

from celery_resilient import Policy, ResilientTask
from tests.chaos.check import Row
from tests.chaos.record import fails_as_planned, running

WORKLOAD = "flow_control"
SLOTS, TENANT_SLOTS, STARTS, TENANT_STARTS, PERIOD = 3, 2, 24, 10, 4
LEAST_USE = 0.9
_BURST, _NOISY = 70, 0
_PERIODS, _SLOT_SECONDS = 4, 2
_FIRST_NUMBERS = {None: 10**9, _NOISY: 2 * 10**9}
"""Where the numbers of a backlog's jobs begin: of the one for all tenants, and of the noisy tenant's own."""
_OPTIONS = {"base": ResilientTask, "tenant_of": "tenant", "ignore_result": True}
_QUICK_RETRIES = {"delay": 0, "max_crashes": 10}


@shared_task(
    name="chaos.slots",
    policy=Policy("chaos-slots", max_concurrency=SLOTS, tenant_concurrency=TENANT_SLOTS, **_QUICK_RETRIES),
    **_OPTIONS,
)
def slots(tenant, number, seconds=0.3, failures=0):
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
    """Each job's task, tenant and failures."""
    chance = random.Random(seed)
    tasks = chance.choices([slots, lines, rates], [2, 2, 5], k=jobs)
    return [(task, chance.choice((_NOISY, _NOISY, 1, 2, 3)), int(chance.random() < 0.15)) for task in tasks]


def sends(seed, jobs):
    """In bursts, so that each limit has a backlog."""
    calls = [
        partial(task.delay, tenant, number, failures=failures)
        for number, (task, tenant, failures) in enumerate(_plan(seed, jobs))
    ]
    return [partial(_send_all, calls[start : start + _BURST]) for start in range(0, jobs, _BURST)]


def _send_all(calls):
    for call in calls:
        call()


def backlogs():
    return [
        partial(_send_backlog, _FIRST_NUMBERS[None], range(6), SLOTS, STARTS),
        partial(_send_backlog, _FIRST_NUMBERS[_NOISY], [_NOISY], TENANT_SLOTS, TENANT_STARTS),
    ]


def _send_backlog(first_number, tenants, most_slots, most_starts):
    calls = [(slots, _SLOT_SECONDS)] * (most_slots * _PERIODS * PERIOD // _SLOT_SECONDS)
    calls += [(rates, 0)] * (most_starts * _PERIODS + 1)
    with transaction.atomic():
        for place, (task, seconds) in enumerate(calls):
            task.delay_on_commit(tenants[place % len(tenants)], first_number + place, seconds)


def slots_used(runs, most):
    """The share of the slots that was in use until the backlog had gone."""
    since, until = runs[most - 1].start, runs[-1].start
    return sum(max(min(run.end, until) - max(run.start, since), 0) for run in runs) / most / (until - since)


def rate_used(runs, starts):
    periods = (len(runs) - 1) // starts
    return periods * PERIOD / (runs[periods * starts].start - runs[0].start)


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


_LIMITS = {
    "max_concurrency": ("slots", None, SLOTS),
    "tenant_concurrency": ("slots", _NOISY, TENANT_SLOTS),
    "max_rate": ("rates", None, STARTS),
    "tenant_rate": ("rates", _NOISY, TENANT_STARTS),
}


def _reached(runs, witness):
    own, peaks = grouped(runs), {"slots": partial(most_at_once, witness=witness), "rates": most_in_a_period}
    return [name for name, (kind, tenant, most) in _LIMITS.items() if peaks[kind](own[kind, tenant]) >= most]


def check(evidence):
    done = {run.notes["number"] for run in evidence.runs if run.value is not None}
    yield Row("lost", sorted(set(range(evidence.jobs)) - done), is_fault=True)
    amid_kills = [run for run in evidence.runs if run.notes["number"] < evidence.jobs]
    yield Row("of four limits, reached amid the kills", _reached(amid_kills, evidence.witness))
    yield from faults(evidence.runs, evidence.witness)


def check_backlogs(evidence):
    unreached = _LIMITS.keys() - _reached(evidence.runs, evidence.witness)
    yield Row("limits never reached", sorted(unreached), is_fault=True)
    for name, (kind, tenant, most) in _LIMITS.items():
        backlog = [run for run in evidence.runs if 0 <= run.notes["number"] - _FIRST_NUMBERS[tenant] < 10**9]
        runs = [run for run in grouped(backlog)[kind, tenant] if run.end]
        used = {"slots": slots_used, "rates": rate_used}[kind](runs, most) if len(runs) > most else 0
        found = [f"{used:.1%}"] if used < LEAST_USE else []
        yield Row(f"{name} used by a backlog", found, is_fault=True, shown=f"{used:.1%}")
