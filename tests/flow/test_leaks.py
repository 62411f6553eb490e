"""A slot, a turn and a unique key come back, however the job that had them ends."""

import time

import pytest
from celery import current_app, shared_task
from celery.beat import ScheduleEntry, Scheduler

from celery_resilient import PermanentError, Policy, ResilientTask, Unique
from django_celery_resilient.models import DeadLetter, Job, RetryPolicy
from tests.flow.tasks import Start, names, starts

pytestmark = pytest.mark.django_db

ONCE = {"max_attempts": 1, "max_crashes": 1, "timeout": 5}


def _run(name):
    starts.append(Start(name, 0))
    if name == "timeout":
        time.sleep(30)
    if name == "discard":
        raise PermanentError


@shared_task(base=ResilientTask, policy=Policy("leaks-slot", max_concurrency=1, **ONCE))
def slot(name, shop="shop"):
    _run(name)


@shared_task(
    base=ResilientTask, policy=Policy("leaks-tenant", tenant_concurrency=1, **ONCE), tenant_of="shop"
)
def tenants_slot(name, shop="shop"):
    _run(name)


@shared_task(base=ResilientTask, policy=Policy("leaks-turn", **ONCE), ordered_by="shop")
def turn(name, shop="shop"):
    _run(name)


@shared_task(
    base=ResilientTask, policy=Policy("leaks-key", **ONCE), unique=Unique(by="shop", until="started")
)
def key(name, shop="shop"):
    _run(name)


@shared_task(base=ResilientTask, unique=True)
def periodic():
    _run("periodic")


@pytest.mark.parametrize("end", ["crash", "timeout", "cancel", "discard"])
@pytest.mark.parametrize("task", [slot, tenants_slot, turn, key], ids=["slot", "tenant", "turn", "key"])
def test_the_next_job_waits_for_the_first_and_runs_however_that_one_ends(resilient, task, end):
    first = Job.objects.filter(task_id=task.delay(end).id)
    with resilient.keep_running():
        resilient.advance(1)
        current_app.send_task(task.name, ["next"])
        resilient.advance(1)
        assert [job.pk for job in resilient.running()] == [first.get().pk]
        if end == "crash":
            resilient.crash_in(task)
        elif end == "timeout":
            RetryPolicy.objects.update_or_create(name=task.policy.name, defaults={"timeout": 0.02})
        elif end == "cancel":
            first.cancel()
        resilient.advance(1)
    resilient.allow_letters()
    resilient.advance(60)
    RetryPolicy.objects.update(timeout=None)
    DeadLetter.objects.filter(job__in=first).discard()
    resilient.drain()
    assert first.get().state == ("cancelled" if end == "cancel" else "discarded")
    assert names().count("next") == 1


def test_a_deploy_that_removes_a_limit_frees_its_backlog(resilient, monkeypatch):
    for name in "abc":
        slot.delay(name)
    with resilient.keep_running():
        resilient.drain()
        assert len(resilient.running()) == 1
        monkeypatch.setattr(type(slot._get_current_object()), "policy", Policy("leaks-no-limit"))
        resilient.drain()
        assert len(resilient.running()) == 3


def test_a_unique_periodic_task_neither_overlaps_nor_piles_up(resilient):
    beat = Scheduler(current_app, lazy=True)
    entry = ScheduleEntry("every minute", periodic.name, schedule=60, app=current_app)

    def tick():
        with current_app.producer_or_acquire() as producer:
            beat.apply_async(entry, producer)
        resilient.advance(60)

    with resilient.keep_running():
        for _ in range(4):
            tick()
        assert sorted(Job.objects.values_list("state", flat=True)) == ["cancelled"] * 3 + ["running"]
    resilient.drain()
    tick()
    assert names() == ["periodic"] * 2
