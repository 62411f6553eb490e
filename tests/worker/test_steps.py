"""Steps on real workers, which are killed at the worst moments."""

import pytest
from celery import chain, chord
from django.contrib.auth.models import Group

from django_celery_resilient.models import Job
from tests.project.journal import read
from tests.support.stack import eventually
from tests.worker import step_tasks as tasks


@pytest.fixture(scope="module")
def stack(open_shared_stack):
    stack = open_shared_stack(tasks, backend="django-db", django={"CELERY_RESILIENT_LEASE": 2})
    yield stack
    stack.kill_all()


@pytest.fixture
def worker(stack):
    return next((each for each in stack.processes if each.alive), None) or stack.start_worker()


def job_of(result, state):
    return eventually(lambda: Job.objects.get(task_id=result.id, state=state), timeout=60)


def effects(name):
    return [record.what for record in read(name)]


def test_each_effect_happens_once_though_the_process_dies_between_every_two_steps(worker):
    result = tasks.order.delay(False)
    job = job_of(result, "succeeded")
    assert (result.get(), effects("order False")) == ([1, 2, 3], ["reserve", "charge", "ship"])
    assert job.attempts.filter(cause="crash").count() == 4


@pytest.mark.parametrize(("side", "writes"), [("before", 2), ("after", 1)])
def test_an_atomic_steps_writes_happen_once_with_a_kill_on_either_side_of_its_commit(worker, side, writes):
    job = job_of(tasks.pays.delay(side), "succeeded")
    assert [attempt.cause for attempt in job.attempts.all()] == ["crash"]
    assert len(read(f"writes {side}")) == writes
    assert Group.objects.get(name__startswith=side).name == f"{side} {writes}"


def test_a_step_that_cannot_be_interrupted_is_killed_and_spends_its_own_attempts(worker):
    job = job_of(tasks.hangs.delay(), "dead")
    assert (job.letter.reason, job.letter.step) == ("timeout", "deaf")
    assert (effects("hangs"), job.crashes) == (["first", "deaf", "deaf"], 0)


def test_an_async_body_has_atomic_steps_and_sleeps(worker):
    result = tasks.awaits.delay("async")
    job_of(result, "succeeded")
    assert (result.get(), len(read("async"))) == (1, 2)


def test_jobs_with_steps_are_links_of_a_chain_and_members_of_a_chord(worker):
    members = [tasks.sleeps.si(name, 0.1) for name in ("left", "right")]
    result = chain(tasks.sleeps.si("head", 0.1), chord(members, tasks.total.s())).delay()
    assert result.get(timeout=60) == 4
    assert read("head")[-1].time < read("left")[0].time


def test_a_chunk_resumes_from_the_item_that_crashed_or_retried(worker):
    assert tasks.item.chunks([(1,), (2,), (3,), (4,)], 4).delay().get(timeout=60) == [[1, 2, 3, 4]]
    assert [record.args for record in read("items")] == [[1], [2], [2], [3], [3], [4]]


def test_a_sleep_outlives_every_worker_and_a_flushed_broker(stack, worker):
    result = tasks.sleeps.delay("nap", 3)
    due_at = job_of(result, "waiting").due_at
    stack.kill_all()
    with stack.app.connection_for_write() as broker:
        broker.default_channel.client.flushdb()
    stack.start_worker()
    job_of(result, "succeeded")
    assert effects("nap") == ["before", "after"]
    assert read("nap")[1].time >= due_at.timestamp()


def test_each_effect_happens_once_though_the_whole_worker_dies_between_every_two_steps(stack, worker):
    result = tasks.order.delay(True)
    for _ in range(4):
        worker.process.wait(60)
        worker = stack.start_worker(concurrency=1, wait=False)
    job_of(result, "succeeded")
    assert (result.get(), effects("order True")) == ([1, 2, 3], ["reserve", "charge", "ship"])


@pytest.mark.parametrize(("kind", "pool"), [("rabbitmq", "threads"), ("redis", "gevent")])
def test_steps_resume_after_a_killed_worker_on_other_brokers_and_pools(request, open_stack, kind, pool):
    broker = request.getfixturevalue(kind).fresh_url()
    stack = open_stack(tasks, broker=broker, django={"CELERY_RESILIENT_LEASE": 2})
    result = tasks.interrupted.delay()
    stack.start_worker(pool=pool, wait=False).process.wait(60)
    stack.start_worker(pool=pool, wait=False)
    job = job_of(result, "succeeded")
    assert effects("interrupted") == ["first", "flaky", "flaky", "last"]
    assert [attempt.cause for attempt in job.attempts.all()] == ["crash", "error", "sleep"]
