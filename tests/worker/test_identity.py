"""A task id is not a job. Each publish is one, whoever sent it and however it was routed."""

from datetime import timedelta
from uuid import uuid4

import pytest
from celery import Celery

from celery_resilient.sending import job_ids
from django_celery_resilient.models import Job
from tests.project.journal import read
from tests.support.stack import eventually
from tests.worker import identity_tasks as tasks
from tests.worker.outcomes import all_settled, letter_of, replay


@pytest.fixture(
    scope="module", autouse=True, params=[("redis", 1), ("rabbitmq", 2)], ids=lambda param: param[0]
)
def stack(request, open_shared_stack):
    broker, workers_protocol = request.param
    url = request.getfixturevalue(broker).fresh_url()
    stack = open_shared_stack(tasks, broker=url, celery={"task_protocol": workers_protocol})
    stack.start_workers(2, concurrency=1)
    yield stack
    stack.kill_all()


@pytest.fixture(params=["stamped", "plain", "stamped, protocol 1", "plain, protocol 1"])
def send(request, stack, monkeypatch):
    """Send as this library's producers do, or as one that has never heard of it."""
    monkeypatch.setattr(job_ids, "tracked_names", {tasks.visit.name} if "stamped" in request.param else set())
    with Celery(broker=stack.app.conf.broker_url, set_as_current=False) as app:
        app.conf.task_protocol = 1 if "protocol 1" in request.param else 2
        yield lambda *args, **options: app.send_task(tasks.visit.name, args, **options)


@pytest.fixture
def name():
    return str(uuid4())


def finished(result, count):
    jobs = Job.objects.filter(task_id=result.id)
    eventually(lambda: jobs.filter(state="succeeded").count() == count)
    assert jobs.count() == count
    return list(jobs.all())


@pytest.mark.parametrize("countdown", [None, 0.3])
def test_the_same_id_sent_again_is_another_job_with_its_own_attempts(send, name, countdown):
    eta = countdown and tasks.visit.app.now() + timedelta(seconds=countdown)
    first, _ = (send(name, 1, task_id=name, eta=eta) for _ in range(2))
    finished(first, 2)
    finished(send(name, 1, task_id=name, eta=eta), 3)
    assert sorted(run.attempt for run in read(name)) == [1, 1, 1, 2, 2, 2]
    assert len({run.key for run in read(name)}) == 3


def test_any_producers_job_is_retried_and_replayed(send, name):
    result = send(name, 1, "bug")
    replay(letter_of(result))
    finished(result, 1)
    assert [(run.task_id, run.attempt) for run in read(name)] == [(result.id, n) for n in (1, 2, 1, 2)]


def test_any_producers_job_can_retry_with_new_arguments(send, name):
    finished(send(name, 0, "retry"), 1)
    assert [run.attempt for run in read(f"{name} again")] == [2]


def test_a_subtask_that_copies_the_headers_is_a_job_of_its_own(name):
    tasks.visit.apply_async([name, 0, "send"], headers={"tenant": "acme"})
    [child] = eventually(lambda: read(f"{name} child"))
    assert child.key != read(name)[0].key


@pytest.mark.parametrize(
    ("exchange", "routing_key", "queues"),
    [
        (tasks.NEWS, "sport.chess", ["all-news", "sport"]),
        (tasks.NEWS, "weather", ["all-news"]),
        (tasks.SHARED, "both", ["left", "right"]),
    ],
    ids=["two topics", "one topic", "direct"],
)
def test_each_queue_that_a_publish_reaches_gets_one_job_and_its_retry(name, exchange, routing_key, queues):
    result = tasks.visit.apply_async(
        [name, 1], exchange=exchange, routing_key=routing_key, declare=[exchange]
    )
    assert sorted(job.queue for job in finished(result, len(queues))) == queues
    assert sorted(run.queue for run in read(name) if run.attempt == 2) == queues


def test_a_broadcast_runs_on_every_worker_and_is_no_job(name):
    exchange = tasks.QUEUES[-1].exchange
    result = tasks.visit.apply_async([name], exchange=exchange, routing_key="celery", declare=[exchange])
    eventually(lambda: len({run.worker for run in read(name)}) == 2)
    all_settled()
    assert not Job.objects.filter(task_id=result.id).exists()
