"""What the ledger publishes a second time must cost nothing, and must reach a claim."""

import time

import pytest

from celery_resilient import publishing
from celery_resilient.core.decision import Cause
from celery_resilient.core.identity import Stamp, new_id
from celery_resilient.core.records import Outgoing, Parcel
from celery_resilient.ledger import ledger
from celery_resilient.sending import outbox
from django_celery_resilient.models import Job
from tests.project.journal import read
from tests.support.stack import eventually
from tests.worker import copied_tasks as tasks


@pytest.fixture(scope="module", autouse=True)
def stack(open_shared_stack):
    stack = open_shared_stack(tasks)
    stack.start_worker()
    return stack


def test_duplicates_do_not_use_up_a_rate_limit(stack):
    _, [message] = outbox.build(tasks.rationed, ("duplicate",), {}, {})
    with stack.app.producer_or_acquire() as producer:
        for _ in range(100):  # Over three minutes' worth of tokens.
            publishing.send(stack.app, producer, Outgoing(Stamp(new_id(), 1), message))
    tasks.rationed.delay("real")
    eventually(lambda: read("real"), timeout=60)
    assert read("duplicate") == []


def test_a_prefetched_message_that_was_backed_up_and_then_expired_is_closed():
    result, [message] = outbox.build(tasks.noted, ("expired",), {}, {"expires": 0.01})
    ledger().intake.back_up(
        [Parcel(outbox.job_of(tasks.noted, message), message, time.time() + 0.1, Cause.REQUEUE)]
    )
    eventually(lambda: Job.objects.get(task_id=result.id).state == "cancelled")
    assert read("expired") == []


def test_a_worker_does_not_take_up_a_queue_by_dispatching_to_it(stack):
    result = tasks.noted.apply_async_on_commit(("elsewhere",), queue="gpu", countdown=1.5)
    eventually(lambda: Job.objects.get(task_id=result.id).state == "queued")
    with stack.app.connection_for_write() as connection:
        connection.default_channel.client.client_kill_filter(_type="normal", skipme=True)
    eventually(lambda: stack.processes[0].log.count("Connected to") > 1)
    eventually(lambda: tasks.noted.delay("after"))
    eventually(lambda: read("after"))
    assert read("elsewhere") == []
