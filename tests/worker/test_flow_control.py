"""Limits and order on four real workers, judged by the record that the jobs keep themselves."""

import time
from itertools import count

import pytest
from django.db import transaction

from django_celery_resilient.models import Job
from django_celery_resilient.operations import policies
from tests.chaos.check import Witness
from tests.chaos.record import Record
from tests.chaos.workloads import flow_control as work
from tests.support.stack import eventually

numbers = count()


@pytest.fixture(scope="module")
def stack(request, open_shared_stack):
    server = "mariadb" if request.config.getoption("database") == "mariadb" else "postgres"
    stack = open_shared_stack(work, database=request.getfixturevalue(server).create_database())
    (stack.folder / "jobs").mkdir()
    stack.start_workers(4, pool="threads", concurrency=3)
    return stack


def run_all(stack, calls):
    """Send the calls as one backlog, and return their runs by kind and tenant."""
    record = Record(stack.folder / "jobs")
    sent = {next(numbers): call for call in calls}
    with transaction.atomic():
        for number, (task, tenant, *more) in sent.items():
            task.delay_on_commit(tenant, number, *more)

    def runs():
        record.refresh()
        own = [run for run in record.runs if run.notes["number"] in sent]
        return sum(run.value is not None for run in own) == len(sent) and own

    found = sorted(eventually(runs, timeout=60), key=lambda run: run.start)
    assert [row for row in work.faults(found, Witness(found, [])) if row.found] == []
    return work.grouped(found)


def test_the_limits_of_a_policy_are_kept_and_used_while_its_lines_keep_their_order(stack):
    runs = run_all(
        stack,
        [(work.slots, number % 4, 1.5) for number in range(10)]
        + [(work.rates, number % 5, 0, number % 9 == 0) for number in range(26)]
        + [(work.lines, number % 3, 0.01, number % 5 == 0) for number in range(60)],
    )
    assert work.slots_used(runs["slots", None], work.SLOTS) >= work.LEAST_USE
    assert work.rate_used(runs["rates", None], work.STARTS) >= work.LEAST_USE
    assert len({run.pid for run in runs["lines", None] + runs["slots", None] + runs["rates", None]}) > 1


def test_a_tenants_limits_are_kept_and_used_and_delay_no_other_tenant(stack):
    noisy = [(work.slots, "noisy", 1.5)] * 7 + [(work.rates, "noisy", 0, 1)] * 6
    runs = run_all(stack, [*noisy, (work.slots, "quiet", 0), (work.rates, "quiet", 0)])
    assert work.slots_used(runs["slots", "noisy"], work.TENANT_SLOTS) >= work.LEAST_USE
    assert work.rate_used(runs["rates", "noisy"], work.TENANT_STARTS) >= work.LEAST_USE
    assert runs["slots", "quiet"][0].start < runs["slots", "noisy"][work.TENANT_SLOTS].start
    assert runs["rates", "quiet"][0].start < runs["rates", "noisy"][work.TENANT_STARTS].start


def test_a_changed_limit_reaches_the_fleet_within_two_seconds_and_stops_no_running_job(stack):
    running = Job.objects.filter(state__in=("claimed", "running"))
    for tenant in range(6):
        work.slots.delay(tenant, next(numbers), 60)
    eventually(lambda: running.count() == work.SLOTS)
    policies.change("chaos-slots", {"max_concurrency": 7})
    eventually(lambda: running.count() == 6)
    policies.change("chaos-slots", {"max_concurrency": 1})
    time.sleep(2)
    work.slots.delay("late", next(numbers), 60)
    work.lines.delay("witness", next(numbers), 0.3)
    eventually(lambda: Job.objects.get(tenant="witness").state == "succeeded")
    assert (running.count(), Job.objects.get(tenant="late").state) == (6, "queued")
