"""Every cell of the table in docs/timeouts.md, and Celery's own limits."""

import pytest

from tests.project.journal import read
from tests.support.stack import eventually
from tests.worker import fault_tasks
from tests.worker import timeout_tasks as tasks
from tests.worker.faults import assert_no_fault_in, causes, job_of

POOLS = ["prefork", "solo", "threads", "gevent"]
FOR_EVER = 600


@pytest.fixture(scope="module", autouse=True)
def workers(open_shared_stack):
    """One for each pool, on a queue of the pool's name."""
    stack = open_shared_stack(tasks, fault_tasks, backend="django-db")
    workers = [stack.start_worker("-Q", pool, pool=pool, wait=False) for pool in POOLS]
    yield [stack.ready(worker) for worker in workers]
    assert all(worker.alive for worker in workers)
    assert_no_fault_in(*workers)


@pytest.fixture
def name(request):
    return request.node.name


def send(task, pool, *args):
    return task.apply_async(args, queue=pool, link_error=fault_tasks.errback.s())


def assert_timed_out(result, name, *, runs, error="TimedOut"):
    job = job_of(result, "dead")
    eventually(lambda: read(f"{name} task_failure"))
    assert (job.letter.reason, job.letter.timed_out, job.crashes) == ("timeout", True, 0)
    assert (causes(job), len(read(name)), result.state) == (["timeout"] * runs, runs, "FAILURE")
    assert [(errback.error, errback.after_runs) for errback in read(f"{name} errback")] == [(error, runs)]
    assert not any(getattr(run, "overlaps", False) for run in read(name))
    return job


def seconds_in_body(name):
    return read(f"{name} stopped")[0].time - read(name)[0].time


@pytest.mark.parametrize(
    ("pool", "way"),
    [
        *((pool, way) for pool in ("prefork", "solo") for way in ("loop", "sleep", "socket")),
        ("threads", "loop"),
        ("gevent", "sleep"),
        ("gevent", "socket"),
    ],
)
def test_a_body_is_interrupted_through_its_except_exception(pool, way, name, record_property):
    assert_timed_out(send(tasks.twice, pool, name, way, FOR_EVER), name, runs=2)
    assert (len(read(f"{name} stopped")), read(f"{name} went on")) == (2, [])
    record_property("seconds in the body", seconds_in_body(name))


@pytest.mark.parametrize("pool", POOLS)
def test_an_async_body_is_cancelled(pool, name, record_property):
    assert_timed_out(send(tasks.awaiting, pool, name), name, runs=2)
    record_property("seconds in the body", seconds_in_body(name))


@pytest.mark.parametrize(
    ("pool", "way"), [("threads", "sleep"), ("threads", "socket"), ("threads", "C"), ("solo", "C")]
)
def test_a_call_that_cannot_be_interrupted_times_out_when_it_returns(pool, way, name, record_property):
    assert_timed_out(send(tasks.once, pool, name, way, 2), name, runs=1)
    assert seconds_in_body(name) >= 2
    record_property("seconds in the body", seconds_in_body(name))


@pytest.mark.parametrize("way", ["loop", "C"])
def test_a_greenlet_that_never_yields_runs_to_its_end_and_its_result_counts(way, name):
    assert causes(job_of(send(tasks.once, "gevent", name, way, 1), "succeeded")) == []


def test_a_child_that_is_stuck_in_c_is_killed_and_its_letter_shows_where(name, record_property):
    result = send(tasks.twice, "prefork", name, "C", FOR_EVER)
    job = assert_timed_out(result, name, runs=2, error="TimeLimitExceeded")
    assert "_call_c" in job.letter.traceback
    record_property("seconds to the next attempt", read(name)[1].time - read(name)[0].time)


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_celerys_hard_limit_is_a_timeout_with_one_errback_after_the_last_attempt(pool, name):
    assert_timed_out(send(tasks.hard, pool, name, "sleep", FOR_EVER), name, runs=2, error="TimeLimitExceeded")


def test_celerys_soft_limit_is_a_timeout_with_one_errback_after_the_last_attempt(name):
    assert_timed_out(send(tasks.soft, "prefork", name), name, runs=2, error="SoftTimeLimitExceeded")


def test_a_tracked_task_is_not_run_again_after_either_limit():
    hard = send(tasks.hard_tracked, "prefork", "hard", "sleep", FOR_EVER)
    soft = send(tasks.soft_tracked, "prefork", "soft")
    assert_timed_out(hard, "hard", runs=1, error="TimeLimitExceeded")
    assert_timed_out(soft, "soft", runs=1, error="SoftTimeLimitExceeded")


def test_a_policys_timeout_takes_the_place_of_celerys_limits(name):
    assert causes(job_of(send(tasks.patient, "prefork", name, "sleep", 2), "succeeded")) == []
