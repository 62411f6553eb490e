"""The result backend or the broker is away just as a job's outcome is to be announced."""

import pytest
from celery import chord

from django_celery_resilient.models import DeadLetter
from tests.project.journal import note, read
from tests.support.servers import Redis
from tests.support.stack import eventually
from tests.worker import canvas_tasks as tasks
from tests.worker.outcomes import all_settled, job_in, value_of

IMPATIENT = {
    "result_backend_transport_options": {"retry_policy": {"max_retries": 1, "interval_start": 0}},
    "task_publish_retry_policy": {"max_retries": 1, "interval_start": 0},
    "broker_transport_options": {"max_retries": 1, "interval_start": 0},
}


@pytest.fixture(scope="module")
def servers():
    with Redis(durable=True) as broker, Redis(durable=True) as backend:
        yield {"broker": broker, "backend": backend}


@pytest.fixture(scope="module", autouse=True)
def stack(open_shared_stack, servers):
    urls = {role: server.fresh_url() for role, server in servers.items()}
    stack = open_shared_stack(tasks, celery=IMPATIENT, **urls)
    stack.start_worker(concurrency=3)
    yield stack
    stack.kill_all()
    # Or each result would try to unsubscribe from a Redis that is gone when it is collected.
    stack.app.backend.result_consumer.cancel_for = lambda task_id: None


@pytest.mark.parametrize("away", ["backend", "broker"])
def test_outcomes_are_announced_when_it_is_back_and_no_body_runs_again(stack, servers, away):
    def add(role, *values, script=()):
        return tasks.add.s(*values, name=f"{away} {role}", script=script)

    chained = (add("link", 1, script=["wait"]) | add("next", 2)).delay()
    joined = chord([add("quick", 1), add("member", 2, script=["wait"])], add("body")).delay()
    failed = add("dies", script=["wait, then bug"]).apply_async(link_error=tasks.queued_errback.s())
    held = [f"{away} {role}" for role in ("link", "member", "dies")]
    eventually(lambda: all(map(read, held)))

    servers[away].stop()
    for name in held:
        note(f"{name} may go on")
    # Successors and errbacks go straight into the ledger, so only the backend can hold an outcome up.
    for result in (chained.parent, failed) if away == "backend" else ():
        job_in("unnotified", task_id=result.id)
    servers[away].start()

    assert (value_of(chained), value_of(joined)) == (3, 3)
    assert isinstance(value_of(failed, "FAILURE"), KeyError)
    eventually(lambda: read(f"errback of {failed.id}"))
    all_settled()
    roles = ("link", "next", "quick", "member", "body", "dies")
    assert {role: len(read(f"{away} {role}")) for role in roles} == dict.fromkeys(roles, 1)
    assert DeadLetter.objects.get(arguments__contains=away).error_type == "KeyError"
