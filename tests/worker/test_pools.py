"""The worker's options that change how its processes and connections come and go."""

import celery
import pytest
from django.db import connection, transaction

from django_celery_resilient.models import Job, Worker
from tests.project.journal import read
from tests.support.stack import eventually, sqlite_in
from tests.worker import fault_tasks as tasks
from tests.worker.faults import assert_no_fault_in, causes, job_of, started


def assert_flaky_jobs_run_twice_each(worker, count):
    results = [tasks.flaky.delay(f"job {number}", 1) for number in range(count)]
    assert [causes(job_of(result, "succeeded")) for result in results] == [["error"]] * count
    assert [len(read(f"job {number}")) for number in range(count)] == [2] * count
    assert "is away" not in worker.log
    assert_no_fault_in(worker)


def connections_to_the_database():
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT COUNT(*) - 1 FROM pg_stat_activity "
            "WHERE datname = current_database() AND backend_type = 'client backend'"
        )
        return cursor.fetchone()[0]


@pytest.mark.parametrize("kind", ["postgres", "django's pool", "sqlite"])
def test_a_new_child_for_each_task_leaves_the_parents_connections_alone(open_stack, postgres, tmp_path, kind):
    database = sqlite_in(tmp_path) if kind == "sqlite" else postgres.create_database()
    database |= {"OPTIONS": {"pool": {"min_size": 1}}} if kind == "django's pool" else {}
    worker = open_stack(tasks, database=database, backend="django-db").start_worker(
        "--max-tasks-per-child=1", concurrency=4
    )
    assert_flaky_jobs_run_twice_each(worker, 6)
    assert len({read(f"job {number}")[0].pid for number in range(6)}) == 6


@pytest.mark.skipif(celery.VERSION < (5, 7), reason="The setting came with Celery 5.7.")
def test_spawned_children_run_jobs_and_survive_a_crash(open_stack):
    settings = {"worker_pool_start_method": "spawn", "worker_proc_alive_timeout": 60}
    worker = open_stack(tasks, celery=settings).start_worker(concurrency=1)
    assert causes(job_of(tasks.dying.delay("dying", "sigkill", 1), "succeeded")) == ["crash"]
    assert "SpawnPoolWorker" in worker.log
    assert_flaky_jobs_run_twice_each(worker, 2)


def test_an_autoscaled_pool_grows_and_shrinks_without_a_crash(open_stack):
    stack = open_stack(tasks)
    worker = stack.start_worker("--autoscale=4,1", concurrency=1, env={"AUTOSCALE_KEEPALIVE": "1"})
    results = [tasks.held.delay("together") for _ in range(4)]
    started("together", times=4)
    tasks.let_go("together")
    eventually(lambda: "Scaling down" in worker.log)
    assert [causes(job_of(result, "succeeded")) for result in results] == [[]] * 4
    assert Worker.objects.get().slots == 4
    assert_flaky_jobs_run_twice_each(worker, 4)


@pytest.mark.parametrize(("pool", "slots"), [("gevent", 500), ("threads", 50)])
def test_many_slots_share_a_few_connections(open_stack, pool, slots):
    worker = open_stack(tasks).start_worker(pool=pool, concurrency=slots)
    for _ in range(slots):
        tasks.gathering.delay(slots)
    eventually(lambda: Job.objects.filter(state="succeeded", crashes=0).count() == slots, timeout=90)
    assert connections_to_the_database() <= 9
    assert_no_fault_in(worker)


def test_a_long_acks_late_job_does_not_make_its_worker_reserve_another(open_stack):
    stack = open_stack(tasks, celery={"worker_prefetch_multiplier": 1})
    busy = stack.start_worker(concurrency=1)
    tasks.held_late.delay("long")
    started("long")
    idle = stack.start_worker(concurrency=1)
    results = [tasks.quick.delay(f"job {number}") for number in range(4)]
    eventually(lambda: all(f"[{result.id}] received" in idle.log for result in results))
    assert busy.log.count("] received") == 1


def test_a_locked_ledger_does_not_stall_the_event_loop(open_stack):
    worker = open_stack(tasks).start_worker()
    ending = tasks.held.delay("ending")
    started("ending")
    job_of(ending, "running")
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("LOCK TABLE resilient_job")
        tasks.let_go("ending"), tasks.let_go("plain")
        parked = tasks.quick.apply_async(("parked",), countdown=1)
        eventually(lambda: f"[{ending.id}] succeeded" in worker.log)
        tasks.held_plain.delay("plain")
        started("plain ended")
    assert all(job_of(result, "succeeded") for result in (ending, parked))


def test_children_whose_jobs_store_no_result_need_no_connection(open_stack):
    open_stack(tasks).start_worker(concurrency=8)
    for _ in range(200):
        tasks.quick.delay("unconnected")
    eventually(lambda: Job.objects.filter(state="succeeded").count() == 200, timeout=90)
    assert len({run.pid for run in read("unconnected")}) > 1
    eventually(lambda: connections_to_the_database() <= 4)
