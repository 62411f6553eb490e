"""Orders that wait for two approvals, fan out and ship, while signals and cancellations race them."""

import random
import time
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial

from celery import shared_task

from celery_resilient import Cancelled, PermanentError, Policy, ResilientTask, StepFailed, step
from django_celery_resilient.models import Job
from tests.chaos.check import Row
from tests.chaos.record import running

# A child that died of crashes may have had its effect, and then nobody could tell whether to refund.
OPTIONS = {"base": ResilientTask, "policy": Policy("chaos-orders", delay=0.2, max_crashes=100)}
APPROVERS = ("ann", "bo")


def effect(task, order, what, value=True):
    """A call to a service that does a thing once for each idempotency key."""
    with running("orders", f"order-{order}/{what}", order=order, what=what, key=task.idempotency_key) as run:
        time.sleep(0.005)
        run.value = value
    return value


@shared_task(name="chaos.make_label", bind=True, ignore_result=True, **OPTIONS)
def make_label(self, order, parcel, is_damaged):
    if is_damaged:
        raise PermanentError("the parcel is damaged")
    return effect(self, order, f"label {parcel}", f"{order}.{parcel}")


@shared_task(name="chaos.ship", bind=True, **OPTIONS)
def ship(self, order, labels, approvers):
    return effect(self, order, "ship", [labels, approvers])


@shared_task(name="chaos.fulfil", bind=True, key=lambda order, *_: f"order-{order}", **OPTIONS)
def fulfil(self, order, parcels, damaged):
    step.run("charge", lambda: effect(self, order, "charge"))
    try:
        approvers = [step.wait_for("approval") for _ in APPROVERS]
        signatures = (make_label.s(order, parcel, parcel == damaged) for parcel in range(parcels))
        labels = step.map("labels", signatures, concurrency=10)
        return step.call("ship", ship.s(order, labels, approvers))
    except (StepFailed, Cancelled):
        step.run("refund", lambda: effect(self, order, "refund"))
        return "refunded"


def planned(seed, orders):
    """Each order's number, its parcels, the one that is damaged, and whether it is cancelled."""
    dice = random.Random(f"orders {seed}")
    for order in range(orders):
        parcels = 50 if order % 20 == 0 else dice.randint(1, 4)
        yield order, parcels, dice.randrange(parcels) if order % 7 == 6 else None, dice.random() < 0.4


def sends(seed, jobs):
    dice, calls = random.Random(f"races {seed}"), []
    for order, parcels, damaged, is_cancelled in planned(seed, jobs):
        calls.append((order, partial(fulfil.delay_on_commit, order, parcels, damaged)))
        # Approvals come before, as and after the job looks for them. Each is sent twice, as a webhook may be.
        moment = order
        for approver in (*APPROVERS, *APPROVERS):
            moment += dice.choice((0, 0, dice.uniform(0, 2)))
            calls.append((moment, partial(_approve, order, approver, dice.uniform(0, 0.01))))
        if is_cancelled:
            calls.append((dice.uniform(order, moment + 4), _jobs_of(order).cancel))
    return [call for _, call in sorted(calls, key=lambda each: each[0])]


def check(evidence):
    keys, shipped = defaultdict(set), {}
    for run in evidence.runs:
        keys[run.notes["order"], run.notes["what"]].add(run.notes["key"])
        if run.notes["what"] == "ship" and run.value:
            shipped[run.notes["order"]] = run.value
    states = dict(Job.objects.filter(task_name=fulfil.name).values_list("key", "state"))
    children = Job.objects.filter(task_name__in=(make_label.name, ship.name))
    made = Counter(children.values_list("parent_id", "task_name", "child_number"))
    found = defaultdict(list)
    for order, parcels, damaged, is_cancelled in planned(evidence.seed, evidence.jobs):
        charges, ships, refunds = (len(keys.get((order, what), ())) for what in ("charge", "ship", "refund"))
        state, right = states.get(f"order-{order}"), [[f"{order}.{n}" for n in range(parcels)], [*APPROVERS]]
        findings = {
            "stuck": state not in ("succeeded", "cancelled"),
            "both": ships and refunds,
            "unsettled": charges != ships + refunds or (not charges and state != "cancelled"),
            "wrong": ships and shipped.get(order) != right,
            "groundless": refunds and damaged is None and not is_cancelled,
            "shipped": ships,
            "refunded": refunds,
            "cancelled": state == "cancelled",
        }
        for name in filter(findings.get, findings):
            found[name].append(order)
    twice = [each for each, count in made.items() if count > 1] + [
        each for each in keys if len(keys[each]) > 1
    ]
    yield Row("signal or wake-up lost", found["stuck"], is_fault=True)
    yield Row("signals or results wrong", found["wrong"], is_fault=True)
    yield Row("child or effect made twice", twice, is_fault=True)
    yield Row("shipped and refunded", found["both"], is_fault=True)
    yield Row("not settled exactly once", found["unsettled"], is_fault=True)
    yield Row("refunded with no cause", found["groundless"], is_fault=True)
    for name in ("shipped", "refunded", "cancelled"):
        yield Row(name, found[name])


def _jobs_of(order):
    return Job.objects.filter(key=f"order-{order}")


def _approve(order, approver, pause):
    time.sleep(pause)
    with suppress(Job.DoesNotExist):  # It was cancelled. Otherwise its order would show as stuck.
        _jobs_of(order).signal("approval", approver, id=approver)
