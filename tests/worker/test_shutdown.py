"""However a worker is asked to stop, nothing is lost and no crash is counted."""

import signal

import pytest

from django_celery_resilient.models import Job, Worker
from tests.project.journal import read
from tests.support.stack import eventually
from tests.worker import fault_tasks as tasks
from tests.worker.faults import LEASE, SHORT_LEASE, assert_no_fault_in, causes, job_of, started, stored


def busy_worker(stack, task=tasks.held, pool="prefork"):
    """A worker with one job running and another behind it."""
    worker = stack.start_worker(pool=pool, concurrency=1)
    running = task.delay("running")
    job_of(running, "running")
    started("running")
    behind = tasks.quick.delay("behind")
    stored(behind)
    return worker, running, behind


def assert_left_cleanly(worker):
    worker.process.wait(60)
    assert not Job.objects.filter(state__in=("claimed", "running")).exists()
    assert worker.name not in Worker.objects.values_list("hostname", flat=True)
    assert_no_fault_in(worker)


def assert_both_succeed(stack, running, behind, *, runs):
    tasks.let_go("running")
    stack.start_worker(pool="solo")
    job = job_of(running, "succeeded")
    assert (job.crashes, job.failures, causes(job)) == (0, 0, ["shutdown"] * (runs - 1))
    assert job_of(behind, "succeeded").crashes == 0
    assert (len(read("running")), len(read("behind"))) == (runs, 1)


@pytest.mark.parametrize("pool", ["prefork", "solo", "threads", "gevent"])
def test_a_warm_shutdown_lets_the_running_job_finish(open_stack, pool):
    stack = open_stack(tasks)
    worker, running, behind = busy_worker(stack, pool=pool)
    worker.process.send_signal(signal.SIGTERM)
    eventually(lambda: "Warm shutdown" in worker.log)
    tasks.let_go("running")
    assert_left_cleanly(worker)
    assert_both_succeed(stack, running, behind, runs=1)


def test_a_draining_worker_keeps_its_lease(open_stack):
    stack = open_stack(tasks, django=SHORT_LEASE)
    worker, running, _ = busy_worker(stack)
    worker.process.send_signal(signal.SIGTERM)
    judge = stack.start_worker(pool="solo")
    row = Worker.objects.filter(hostname=judge.name)
    eventually(lambda: (row.get().seen_at - row.get().started_at).total_seconds() > 2 * LEASE)
    tasks.let_go("running")
    assert (causes(job_of(running, "succeeded")), len(read("running"))) == ([], 1)


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_cold_shutdown_hands_the_running_job_back(open_stack, pool):
    stack = open_stack(tasks)
    worker, running, behind = busy_worker(stack, pool=pool)
    if pool == "threads":  # Celery's signal handler deadlocks if it interrupts the handing over of a task.
        eventually(lambda: stack.app.control.ping(limit=1))
    worker.process.send_signal(signal.SIGQUIT)
    assert_left_cleanly(worker)
    assert_both_succeed(stack, running, behind, runs=2)


@pytest.mark.parametrize("pool", ["solo", "threads"])
def test_a_cold_shutdown_waits_for_a_body_that_it_cannot_stop(open_stack, pool):
    stack = open_stack(tasks)
    worker, running, behind = busy_worker(stack, pool=pool)
    if pool == "threads":  # Celery's signal handler deadlocks if it interrupts the handing over of a task.
        eventually(lambda: stack.app.control.ping(limit=1))
    worker.process.send_signal(signal.SIGQUIT)
    eventually(lambda: "will terminate all running tasks" in worker.log)
    tasks.let_go("running")
    assert_left_cleanly(worker)
    assert_both_succeed(stack, running, behind, runs=1)


def test_a_cold_shutdown_stops_an_acks_late_job_that_has_its_ack_already(open_stack):
    stack = open_stack(tasks, django={"CELERY_RESILIENT_LEASE": 1})
    worker, running, behind = busy_worker(stack, tasks.held_late)
    worker.process.send_signal(signal.SIGQUIT)
    assert_left_cleanly(worker)
    assert [Job.objects.get(task_id=each.id).waiting_for for each in (running, behind)] == ["shutdown", None]


def test_a_soft_shutdown_lets_one_job_finish_and_hands_back_another(open_stack):
    stack = open_stack(tasks, celery={"worker_soft_shutdown_timeout": 3})
    worker = stack.start_worker()
    running, brief = tasks.held.delay("running"), tasks.held.delay("behind")
    started("running"), started("behind")
    worker.process.send_signal(signal.SIGQUIT)
    tasks.let_go("behind")
    assert_left_cleanly(worker)
    assert_both_succeed(stack, running, brief, runs=2)


def test_a_sigterm_to_every_process_as_from_systemd_is_no_crash(open_stack):
    stack = open_stack(tasks)
    worker, running, behind = busy_worker(stack)
    worker.signal_all(signal.SIGTERM)
    assert_left_cleanly(worker)
    assert_both_succeed(stack, running, behind, runs=2)
