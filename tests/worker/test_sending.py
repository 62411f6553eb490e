"""However a job is sent and routed, it runs once."""

from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from asgiref.sync import async_to_sync
from celery import Celery, group, signals
from django.db import OperationalError, connection, transaction
from django.test.utils import CaptureQueriesContext

from celery_resilient.sending import delay, wakeups
from django_celery_resilient.ledger import transitions
from django_celery_resilient.models import Job
from tests.project.journal import read
from tests.support.stack import eventually
from tests.worker import queue_tasks as tasks
from tests.worker.faults import started
from tests.worker.outcomes import all_settled, job_in

VIDEO = {"exchange": "media", "routing_key": "video.compress"}


@pytest.fixture(scope="module", autouse=True, params=["redis", "rabbitmq"])
def stack(request, open_shared_stack):
    backend = "rpc://" if request.param == "rabbitmq" else "django-db"
    stack = open_shared_stack(
        tasks, broker=request.getfixturevalue(request.param).fresh_url(), backend=backend
    )
    stack.workers = stack.start_workers(2, concurrency=1)
    yield stack
    stack.kill_all()


def is_stored(result):
    return Job.objects.filter(task_id=result.id).exists()


def test_a_resilient_job_is_in_the_ledger_when_the_call_returns():
    nowhere = {"queue": "unserved"}
    assert is_stored(tasks.noted.apply_async(["now"], **nowhere))
    assert is_stored((tasks.noted.si("first").set(**nowhere) | tasks.noted.si("second")).delay().parent)
    assert not is_stored(tasks.tracked.apply_async(["whole"], **nowhere))
    result = async_to_sync(tasks.noted.adelay)("awaited")
    assert (is_stored(result), result.get(timeout=30)) == (True, 1)
    Job.objects.filter(queue="unserved").delete()


def test_a_group_is_written_in_bulk():
    with CaptureQueriesContext(connection) as queries:
        group(tasks.noted.si("member") for _ in range(60)).delay()
    assert sum(query["sql"].startswith('INSERT INTO "resilient_job"') for query in queries) == 1
    assert len(started("member", 60)) == 60


def test_in_a_transaction_delay_keeps_celerys_meaning():
    with transaction.atomic():
        tasks.noted.delay("rolled back")
        started("rolled back")
        transaction.set_rollback(True)


def test_a_job_that_the_database_does_not_take_goes_by_the_broker(monkeypatch):
    monkeypatch.setattr(delay, "_failed_at", [float("-inf")])
    insert = transitions.insert

    def answer_is_lost(jobs):
        insert(jobs)
        raise OperationalError

    with mock.patch.object(transitions, "insert", answer_is_lost):
        twice = tasks.noted.delay("both ways")
    assert (tasks.noted.delay("held off").get(timeout=30), twice.get(timeout=30)) == (1, 1)
    all_settled()
    assert (len(read("both ways")), Job.objects.filter(task_id=twice.id).count()) == (1, 1)


@pytest.mark.parametrize("call", ["delay", "delay_on_commit"])
def test_results_and_publish_signals_work_as_in_celery(call):
    heard = []

    def hear(signal, headers, **_):
        heard.append((signal.name, headers["id"]))

    for signal in (signals.before_task_publish, signals.after_task_publish):
        signal.connect(hear)
    result = getattr(tasks.noted, call)(f"result of {call}")
    assert result.get(timeout=30) == 1
    assert heard == [("before_task_publish", result.id), ("after_task_publish", result.id)]


@pytest.mark.parametrize(
    ("route", "key", "runs"),
    [
        (VIDEO, "video.compress", 1),
        ({"exchange": tasks.NEWS, "routing_key": "sport.chess", "declare": [tasks.NEWS]}, "sport.chess", 1),
        ({"queue": tasks.QUEUES[-1]}, None, 2),
    ],
    ids=["direct", "topic", "broadcast"],
)
@pytest.mark.parametrize("countdown", [None, 1])
def test_a_route_through_an_exchange_is_published_when_it_is_due(stack, route, key, runs, countdown):
    for queue in tasks.QUEUES:
        stack.app.amqp.queues.add(queue)
    name, sent = f"{key} {countdown}", datetime.now(UTC).timestamp()
    result = tasks.noted.apply_async_on_commit([name], countdown=countdown, **route)
    job_in("published", task_id=result.id)
    started(name, runs)
    all_settled()
    assert len({run.worker for run in read(name)}) == len(read(name)) == runs
    assert all(run.time >= sent + (countdown or 0) and key in (None, run.key) for run in read(name))


def test_a_retry_follows_its_new_routing_key():
    tasks.rerouted.apply_async(["rerouted"], **VIDEO)
    runs = started("rerouted", 2)
    assert [(run.key, run.retries) for run in runs] == [("video.compress", 0), ("image.resize", 1)]


def test_a_worker_without_the_package_runs_each_job_once_and_ignores_wake_ups(stack):
    command = (
        "-m",
        "celery",
        "-A",
        "tests.worker.stock_app",
        "worker",
        "-Q",
        "old",
        "-P",
        "solo",
        "-l",
        "INFO",
    )
    stock = stack.start(*command, "--without-mingle", "--without-gossip")
    results = [tasks.tracked.apply_async_on_commit([f"old {number}"], queue="old") for number in range(5)]
    for number, result in enumerate(results):
        job_in("published", task_id=result.id), started(f"old {number}")
    eventually(lambda: stock.log.count("succeeded") == 10)
    stock.kill()
    assert [len(read(f"old {number}")) for number in range(5)] == [1] * 5
    assert "ERROR" not in stock.log


@pytest.mark.parametrize("name", ["default", "web"])
def test_a_sender_whose_app_has_another_name_strands_nothing(stack, name):
    with Celery(name, broker=stack.app.conf.broker_url, set_as_current=False) as app:
        noted = app.tasks[tasks.noted.name]
        results = [
            noted.delay(name),
            noted.at(datetime.now(UTC) + timedelta(seconds=1), name),
            app.tasks[tasks.requeued.name].delay_on_commit(f"{name} requeued"),
        ]
        wakeups.flush(10)
    assert {job_in("succeeded", task_id=result.id).app for result in results} == {"project"}


def test_a_requeued_job_knows_that_it_is_redelivered():
    job_in("succeeded", task_id=tasks.requeued.delay("requeued").id)
    assert len(read("requeued")) == 2


def test_the_latest_possible_eta_waits_and_stops_nothing(stack):
    never = datetime.max.replace(tzinfo=UTC)
    results = [
        task.apply_async(["never"], eta=never) for task in (tasks.noted, tasks.tracked) for _ in range(4)
    ]
    assert all(job_in("waiting", task_id=result.id) for result in results)
    assert tasks.noted.delay("after never").get(timeout=30) == 1
    Job.objects.filter(state="waiting").delete()


@pytest.mark.parametrize("depth", [600, 20_000])
def test_an_argument_that_is_nested_too_deeply_ends_no_worker(stack, depth):
    body = f'[["deep", {"[" * depth}{"]" * depth}], {{}}, {{}}]'
    with stack.app.producer_or_acquire() as producer:
        headers = {"task": tasks.noted.name, "id": f"depth {depth}", "ignore_result": True}
        producer.publish(
            body,
            routing_key="celery",
            headers=headers,
            content_type="application/json",
            content_encoding="utf-8",
        )
    eventually(lambda: Job.objects.get(task_id=f"depth {depth}").state in ("succeeded", "dead"))
    assert tasks.noted.delay(f"after {depth}").get(timeout=30) == 1
    assert all(worker.alive for worker in stack.workers)
