"""Which jobs a worker takes from the ledger, and when."""

import time

import pytest
from django.db import connection
from redis import Redis as Client

from celery_resilient.sending import wakeups
from django_celery_resilient.models import Job
from tests.project.journal import read
from tests.support.proxy import Proxy
from tests.support.servers import Redis
from tests.support.stack import eventually
from tests.worker import fault_tasks, queue_tasks
from tests.worker.awkward_tasks import noise
from tests.worker.faults import LEASE, QUORUM, SHORT_LEASE, causes, job_of, started, stored, whole_messages


def queue_length(stack):
    with stack.app.connection_for_write() as broker:
        if broker.transport.driver_type == "redis":
            return broker.default_channel.client.llen("celery")
        return broker.default_channel.queue_declare("celery", passive=True).message_count


def test_a_redis_that_forgets_everything_loses_no_job(open_stack):
    with Redis() as broker:
        stack = open_stack(fault_tasks, broker=broker.url)
        worker = stack.start_worker(concurrency=1)
        fault_tasks.held.delay("busy")
        started("busy")
        stored(fault_tasks.held_tracked.delay("received"))
        for _ in range(200):
            fault_tasks.quick.delay("unstarted")
        broker.kill()
        fault_tasks.let_go("busy"), fault_tasks.let_go("received")
        broker.start()
        eventually(lambda: Job.objects.filter(state="succeeded").count() == 202, timeout=90)
        assert [len(read(name)) for name in ("busy", "received", "unstarted")] == [1, 1, 200]
        worker.kill()


@pytest.mark.parametrize("broker", ["redis", "classic", "quorum"])
def test_the_brokers_queue_length_follows_the_backlog(open_stack, request, broker):
    url = request.getfixturevalue("redis" if broker == "redis" else "rabbitmq").fresh_url()
    stack = open_stack(fault_tasks, broker=url, celery=QUORUM if broker == "quorum" else {})
    for _ in range(60):
        fault_tasks.held.delay("backlog")
    wakeups.flush(30)
    stack.start_worker()
    started("backlog", 2)
    time.sleep(1)  # Time in which to take too many.
    assert 60 - 16 <= queue_length(stack) <= 60 - 2
    assert Job.objects.filter(state="queued").count() == 58
    fault_tasks.let_go("backlog")
    started("backlog", 60)
    eventually(lambda: queue_length(stack) == 0)


def test_jobs_that_were_claimed_ahead_do_not_wait_behind_a_long_one(open_stack):
    stack = open_stack(fault_tasks)
    for number in range(400):
        fault_tasks.quick_or_held.delay("long" if number == 300 else "short")
    stack.start_worker(concurrency=1)
    started("long")
    eventually(lambda: Job.objects.filter(state="queued").count() == 99)
    stack.start_worker(concurrency=1)
    assert len(started("short", 399)) == 399


def test_a_rate_limit_makes_no_duplicate_and_holds_up_no_other_task(open_stack):
    stack = open_stack(queue_tasks, django=SHORT_LEASE)
    for number in range(25):
        queue_tasks.rationed.delay(f"rationed {number}")
    other = queue_tasks.noted.delay("other")
    stack.start_worker(concurrency=1)
    job_of(other, "succeeded")
    started("rationed 24")
    runs = [read(f"rationed {number}") for number in range(25)]
    assert [len(each) for each in runs] == [1] * 25
    assert read("other")[0].time < runs[20][0].time
    assert runs[24][0].time - runs[0][0].time >= 4.4
    assert queue_length(stack) == 0


@pytest.mark.parametrize(("broker", "order"), [("redis", [0, 3, 9]), ("rabbitmq", [9, 3, 0])])
def test_priority_means_what_it_means_on_the_broker(open_stack, request, broker, order):
    url = request.getfixturevalue(broker).fresh_url()
    stack = open_stack(fault_tasks, broker=url, celery={"task_queue_max_priority": 10})
    for priority in (3, 0, 9):
        fault_tasks.quick.apply_async([f"priority {priority}"], priority=priority)
    stack.start_worker(concurrency=1)
    assert sorted(order, key=lambda priority: started(f"priority {priority}")[0].time) == order


def test_a_worker_leaves_a_task_that_it_lacks_to_one_that_has_it(open_stack):
    stack = open_stack(fault_tasks)
    knowing = stack.start_worker("--include", "tests.worker.released_tasks", concurrency=1)
    fault_tasks.held.delay("busy")
    started("busy")
    stack.start_worker(concurrency=1)
    results = [stack.app.send_task("new.tracked", [f"new {number}"]) for number in range(10)]
    stored(*results)
    job_of(fault_tasks.quick.delay("has looked"), "succeeded")
    fault_tasks.let_go("busy")
    assert [causes(job_of(result, "succeeded")) for result in results] == [[]] * 10
    assert knowing.log.count("new.tracked[") == 20


@pytest.mark.parametrize(("count", "seconds"), [(300, 0.05), (20, 0.7)])
def test_a_stream_of_plain_tasks_does_not_starve_the_ledger(open_stack, count, seconds):
    stack = open_stack(fault_tasks)
    for _ in range(count):
        fault_tasks.slow_plain.delay("plain", seconds)
    stack.start_worker(concurrency=1)
    started("plain")
    job_of(fault_tasks.quick.apply_async(["timer"], countdown=0.6), "succeeded")
    assert len(read("plain")) < count


def test_revoking_a_job_in_a_long_transaction_stalls_no_worker(open_stack):
    stack = open_stack(queue_tasks)
    stack.start_workers(2)
    locked = queue_tasks.in_a_long_transaction.delay("locked")
    started("locked")
    assert len(stack.app.control.revoke(locked.id, reply=True, limit=2, timeout=30)) == 2
    for result in [queue_tasks.tracked.delay("meanwhile") for _ in range(10)]:
        job_of(result, "succeeded")
    fault_tasks.let_go("locked")
    job_of(locked, "cancelled")
    assert len(read("locked")) == 1


def test_tables_that_are_missing_for_a_while_stop_no_worker(open_stack):
    stack = open_stack(fault_tasks, django=SHORT_LEASE)
    worker = stack.start_worker()
    results = [fault_tasks.held.delay("ending"), fault_tasks.held_then_flaky.delay("failing")]
    started("ending"), started("failing")
    with connection.cursor() as cursor, whole_messages():
        cursor.execute("ALTER TABLE resilient_job RENAME TO being_restored")
        fault_tasks.let_go("ending"), fault_tasks.let_go("failing")
        results += [fault_tasks.quick.delay("arriving") for _ in range(20)]
        eventually(lambda: "does not exist" in worker.log)
        time.sleep(LEASE)  # The restore.
        cursor.execute("ALTER TABLE being_restored RENAME TO resilient_job")
    assert [causes(job_of(result, "succeeded")) for result in results] == [[], ["error"], *[[]] * 20]
    assert [len(read(name)) for name in ("ending", "failing", "arriving")] == [1, 2, 20]


def test_messages_that_together_exceed_mysqls_packet_limit_are_all_stored(open_stack, mariadb):
    stack = open_stack(queue_tasks, database=mariadb.create_database())
    with whole_messages():
        results = [
            queue_tasks.noted.apply_async(["large", noise(230_000)], countdown=3600) for _ in range(100)
        ]
    stack.start_worker("--prefetch-multiplier=100")
    stored(*results)
    with Client.from_url(stack.app.conf.broker_url) as broker:
        eventually(lambda: not broker.exists("celery", "unacked"))


@pytest.mark.parametrize("server", ["postgres", "mariadb"])
def test_connections_that_hang_are_replaced_and_no_job_runs_twice(open_stack, request, server):
    database = request.getfixturevalue(server).create_database()
    stack = open_stack(fault_tasks, database=database, django={"CELERY_RESILIENT_LEASE": 5})
    with Proxy(database["PORT"]) as proxy:
        through_proxy = {"default": database | {"PORT": proxy.port}}
        stack.start_worker(concurrency=3, env=stack.environment_with(DATABASES=through_proxy))
        stack.start_worker(
            "-Q", "unused", pool="solo"
        )  # It would take over the jobs of a worker with no lease.
        eventually(lambda: proxy.freeze(having_sent=b"active_at"))
        result = fault_tasks.held.delay("once")
        started("once")
        time.sleep(8)  # Past the lease that the frozen connection had renewed.
        assert proxy.freeze()
        fault_tasks.let_go("once")
        assert causes(job_of(result, "succeeded")) == []
        job_of(fault_tasks.quick.delay("afterwards"), "succeeded")
        assert len(read("once")) == 1
        stack.kill_all()


def test_a_job_that_was_claimed_and_not_started_is_never_a_crashed_letter(open_stack):
    stack = open_stack(fault_tasks, django=SHORT_LEASE)
    results = [
        fault_tasks.dying_once_only.delay(f"job {number}", "whole worker", number == 200)
        for number in range(300)
    ]
    stack.start_worker(concurrency=1, wait=False).process.wait(90)
    claimed = list(Job.objects.filter(state="claimed").values_list("task_id", flat=True))
    stack.start_worker(concurrency=1)
    assert job_of(results[200], "dead").letter.reason == "crashed"
    eventually(lambda: not Job.objects.exclude(state__in=("succeeded", "dead")).exists(), timeout=90)
    assert [len(read(f"job {number}")) for number in range(300)] == [1] * 300
    assert not Job.objects.filter(task_id__in=claimed).exclude(state="succeeded").exists()
