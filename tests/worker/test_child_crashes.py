"""A job's own process dies, and the worker lives."""

import pytest

from tests.project.journal import read
from tests.support.stack import eventually
from tests.worker import fault_tasks as tasks
from tests.worker.faults import assert_no_fault_in, causes, job_of


@pytest.fixture(scope="module", autouse=True)
def worker(open_shared_stack):
    worker = open_shared_stack(tasks, backend="django-db").start_worker()
    yield worker
    assert_no_fault_in(worker)


def send(task, name, how="sigkill", times=99):
    return task.apply_async((name, how, times), link_error=tasks.errback.s())


def assert_failed_once(name, *, after_runs):
    eventually(lambda: read(f"{name} task_failure"))
    job_of(tasks.quick.delay(f"after {name}"), "succeeded")
    assert [(each.error, each.after_runs) for each in read(f"{name} errback")] == [
        ("WorkerLostError", after_runs)
    ]
    assert (len(read(name)), len(read(f"{name} task_failure"))) == (after_runs, 1)


@pytest.mark.parametrize("how", ["sigkill", "segfault", "sys.exit"])
def test_a_job_whose_process_dies_runs_again_and_spends_no_attempt(how):
    result = send(tasks.dying, how, how, times=1)
    job = job_of(result, "succeeded")
    assert (result.get(), job.crashes, job.failures, causes(job)) == (2, 1, 0, ["crash"])
    assert read(f"{how} errback") == read(f"{how} task_failure") == []


def test_a_job_that_always_kills_its_process_becomes_a_letter_while_others_go_on():
    poison = send(tasks.dying, "poison")
    others = [tasks.quick.delay(f"other {number}") for number in range(10)]
    assert job_of(poison, "dead").letter.reason == "crashed"
    assert [job_of(other, "succeeded").crashes for other in others] == [0] * 10
    assert poison.state == "FAILURE"
    assert_failed_once("poison", after_runs=3)


def test_a_tracked_task_without_acks_late_is_not_run_again():
    assert job_of(send(tasks.dying_tracked, "early"), "dead").letter.reason == "crashed"
    assert_failed_once("early", after_runs=1)


def test_a_tracked_task_with_acks_late_runs_again():
    result = send(tasks.dying_late, "late once", times=1)
    assert (job_of(result, "succeeded").crashes, result.get()) == (1, 2)


def test_reject_on_worker_lost_no_longer_loops_for_ever():
    assert job_of(send(tasks.dying_late, "late"), "dead").letter.reason == "crashed"
    assert_failed_once("late", after_runs=3)


def test_a_projects_own_request_class_sees_the_crashes_and_adds_no_run_or_errback():
    assert job_of(send(tasks.dying_watched, "watched"), "dead").letter.reason == "crashed"
    assert_failed_once("watched", after_runs=3)
    assert len(read("watched was seen to fail")) >= 3
