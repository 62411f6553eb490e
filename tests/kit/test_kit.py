"""The `resilient` fixture, used as a project would use it."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest
from celery import Celery, chain, chord, shared_task
from django.contrib.auth.models import Group
from django.db import IntegrityError, transaction

from celery_resilient import Breaker, PermanentError, Policy, ResilientTask, step
from django_celery_resilient.models import DeadLetter, RetryPolicy

pytestmark = pytest.mark.django_db

STEADY = Policy("kit-steady", max_attempts=4, delay=10, jitter="none")
seen = []


@pytest.fixture(autouse=True)
def _nothing_seen():
    seen.clear()


@shared_task(base=ResilientTask, policy=STEADY)
def flaky(failures):
    seen.append("flaky")
    if len(seen) <= failures:
        raise ConnectionError("down")
    return len(seen)


@shared_task(base=ResilientTask, policy=STEADY)
def onboard(name="ann"):
    seen.append("body")
    step.run("create", lambda: seen.append("create"))
    step.delay("cool-off", timedelta(days=3))
    step.run("greet", lambda: seen.append("greet"))
    return name


@shared_task
def plain(value):
    seen.append(value)
    return value


@shared_task(base=ResilientTask)
def broken():
    raise PermanentError("no such customer")


def test_nothing_runs_until_the_test_says_so(resilient):
    result = flaky.delay(0)
    assert seen == []
    with pytest.raises(AssertionError, match="drain"):
        result.get()
    resilient.drain()
    assert result.get() == 1


def test_draining_skips_the_waits_and_reports_them(resilient):
    result = flaky.delay(3)
    resilient.drain()
    job = resilient.job(result)
    assert (job.state, job.attempts, job.waits) == ("succeeded", 4, [10, 20, 40])
    assert resilient.elapsed == timedelta(seconds=70)


def test_advancing_runs_only_what_falls_due(resilient):
    flaky.delay(3)
    resilient.advance(29)
    assert (len(seen), resilient.job().state) == (2, "waiting")
    resilient.advance(1)
    assert len(seen) == 3


def test_a_three_day_workflow_takes_no_real_time(resilient):
    onboard.delay()
    resilient.drain()
    assert seen == ["body", "create", "body", "greet"]
    assert resilient.job(onboard).steps == ["create", "cool-off", "greet"]
    assert resilient.elapsed == timedelta(days=3)


def test_a_crash_after_a_named_step_resumes_after_it(resilient):
    resilient.crash_after("create")
    onboard.delay()
    resilient.drain()
    assert seen == ["body", "create", "body", "body", "greet"]
    assert [entry.cause for entry in resilient.job().history] == ["crash", "sleep"]


def test_rerunning_after_every_step_repeats_only_what_is_outside_steps(resilient):
    resilient.rerun_after_every_step()
    onboard.delay()
    resilient.drain()
    assert (seen.count("body"), seen.count("create"), seen.count("greet")) == (5, 1, 1)
    assert resilient.job().waits == [3 * 86400]


def test_a_letter_can_be_looked_at_and_replayed(resilient):
    result = flaky.delay(4)
    resilient.drain()
    assert resilient.letter(result).reason == "exhausted"
    DeadLetter.objects.all().replay()
    resilient.drain()
    assert (resilient.job(result).state, result.get()) == ("succeeded", 5)


def test_chains_and_chords_run_through_tracked_and_plain_tasks(resilient):
    linked = chain(flaky.s(1), onboard.s(), plain.s()).delay()
    gathered = chord([onboard.s("a"), onboard.s("b")], plain.s()).delay()
    resilient.drain()
    assert (linked.get(), gathered.get()) == (linked.parent.parent.get(), ["a", "b"])


@pytest.mark.parametrize("task", [plain, flaky])
def test_a_countdown_is_on_the_virtual_clock(resilient, task):
    resilient.advance(timedelta(days=1))
    task.apply_async((0,), countdown=60)
    resilient.advance(59)
    assert not seen
    resilient.advance(1)
    assert len(seen) == 1


def test_a_revoked_job_does_not_run_again(resilient):
    result = flaky.delay(3)
    resilient.advance()
    result.revoke()
    resilient.drain()
    assert (len(seen), resilient.job().state, result.state) == (1, "cancelled", "REVOKED")


@pytest.mark.parametrize("attempts", [1, 2])
def test_each_test_gets_its_own_overrides(resilient, attempts):
    RetryPolicy.objects.create(name=STEADY.name, max_attempts=attempts)
    flaky.delay(9)
    resilient.drain()
    assert resilient.letter().attempts.count() == attempts


@shared_task(
    base=ResilientTask, policy=Policy("kit-guarded", delay=1, breaker=Breaker(failures=2, cooldown=600))
)
def guarded():
    seen.append("call")
    if len(seen) <= 2:
        raise ConnectionError


def test_draining_waits_out_an_open_breaker(resilient):
    results = [guarded.delay() for _ in range(3)]
    resilient.drain()
    assert {resilient.job(result).state for result in results} == {"succeeded"}
    assert resilient.elapsed >= timedelta(seconds=600)


@shared_task(base=ResilientTask)
def writes_as_on_a_worker():
    with pytest.raises(IntegrityError):
        Group.objects.create(name="taken")
    with suppress(KeyError), transaction.atomic():
        Group.objects.create(name="undone")
        transaction.on_commit(lambda: seen.append("undone"))
        raise KeyError
    with transaction.atomic():
        Group.objects.create(name="kept")
        transaction.on_commit(lambda: seen.append("kept"))


@pytest.mark.parametrize("_again", [1, 2])
def test_a_job_is_in_autocommit_and_is_rolled_back_with_the_test(resilient, _again):
    Group.objects.create(name="taken")
    writes_as_on_a_worker.delay()
    resilient.drain()
    assert set(Group.objects.values_list("name", flat=True)) == {"taken", "kept"}
    assert seen == ["kept"]


@shared_task(base=ResilientTask)
async def counts_groups():
    await asyncio.sleep(0)
    return await step.arun("count", Group.objects.acount)


def test_an_async_body_sees_the_tests_data(resilient):
    Group.objects.create(name="one")
    result = counts_groups.delay()
    resilient.drain()
    assert result.get() == 1


@pytest.mark.django_db(transaction=True)
def test_it_works_with_real_transactions_too(resilient):
    result = onboard.delay()
    resilient.drain()
    assert result.get() == "ann"


@pytest.mark.parametrize("eager", [False, True])
def test_the_projects_broker_backend_and_eager_setting_are_left_alone(resilient, tmp_path, eager):
    nowhere = f"redis+socket://{tmp_path}/nothing-listens.sock"
    app = Celery("elsewhere", set_as_current=False)
    settings = {"BROKER_URL": nowhere, "RESULT_BACKEND": nowhere, "TASK_ALWAYS_EAGER": eager}
    app.config_from_object({f"CELERY_{name}": value for name, value in settings.items()}, namespace="CELERY")
    result = app.tasks[flaky.name].delay(1)
    resilient.drain()
    assert (result.get(), resilient.job().waits) == (2, [10])


def test_jobs_cannot_run_inside_the_tests_own_transaction(resilient):
    with transaction.atomic(), pytest.raises(AssertionError, match="open transaction"):
        resilient.drain()


def test_a_project_on_message_protocol_1_works(resilient):
    result = Celery("old", set_as_current=False, task_protocol=1).tasks[flaky.name].delay(1)
    resilient.drain()
    assert result.get() == 2


@shared_task(base=ResilientTask)
def errback(task_id):
    seen.append(task_id)


def test_an_errback_runs_as_a_job_of_its_own(resilient):
    result = broken.apply_async(link_error=errback.s())
    resilient.drain()
    assert (resilient.letter(broken).reason, seen) == ("permanent", [result.id])
    assert resilient.job(errback).state == "succeeded"
