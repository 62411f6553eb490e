"""Signals, children and cancelling on real workers. `make chaos` runs the same orders among kills."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from django.db import connections, transaction

from celery_resilient.core.states import UNFINISHED
from django_celery_resilient.models import Job
from tests.chaos.check import WorkloadEvidence
from tests.chaos.record import Record
from tests.chaos.workloads import orders
from tests.project import config
from tests.support.stack import eventually

SEED, ORDERS = 3, 30


@pytest.fixture(scope="module")
def stack(open_shared_stack):
    stack = open_shared_stack(orders)
    Path(config.read()["folder"], "jobs").mkdir()
    stack.start_worker(concurrency=1)
    yield stack
    stack.kill_all()


def settle():
    eventually(lambda: not Job.objects.filter(state__in=UNFINISHED).exists(), timeout=120)


def test_one_slot_finishes_an_order_whose_signals_lock_nothing_and_come_with_their_commit(stack):
    orders.fulfil.delay(1000, 50, None)
    order = Job.objects.filter(key="order-1000")
    eventually(lambda: order.get(waiting_for="signal"))

    def lock():
        with transaction.atomic():
            found = order.select_for_update(nowait=True).get()
        connections.close_all()
        return found

    with transaction.atomic(), ThreadPoolExecutor(1) as elsewhere:
        for approver in orders.APPROVERS:
            order.signal("approval", approver)
        assert elsewhere.submit(lock).result().state == "held"
    job = eventually(lambda: order.get(state="succeeded"), timeout=60)
    assert [attempt.step for attempt in job.attempts.all()] == ["approval", "labels", "ship"]
    assert Job.objects.filter(parent=job, state="succeeded").count() == 51


def test_every_order_is_shipped_or_refunded_once_though_signals_and_cancellations_race(stack):
    stack.start_worker()
    dice = random.Random(SEED)
    for send in orders.sends(SEED, ORDERS):
        send()
        time.sleep(dice.uniform(0, 0.04))
    settle()
    record = Record(Path(config.read()["folder"], "jobs"))
    record.refresh()
    rows = list(orders.check(WorkloadEvidence(SEED, ORDERS, record.runs, [], None)))
    assert {row.label: row.found for row in rows if row.is_fault and row.found} == {}
    assert all(row.found for row in rows if not row.is_fault)
