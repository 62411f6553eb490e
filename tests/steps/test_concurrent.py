"""Steps and control flow in task groups and threads."""

import asyncio
import time

import pytest
from celery.exceptions import Ignore, Reject

from celery_resilient import PermanentError, Policy, StepFailed, step
from django_celery_resilient.models import DeadLetter
from tests.steps.scripted import Service, task


async def grouped(*awaitables):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in awaitables]
    return [each.result() for each in tasks]


async def nested(*awaitables):
    return [value for [value] in await grouped(*map(grouped, awaitables))]


async def gathered(*awaitables):
    return await asyncio.gather(*awaitables)


async def raising(error):
    raise error


def slowly(service):
    async def call():
        await asyncio.sleep(0.05)
        return service()

    return call


@pytest.mark.parametrize("together", [grouped, nested, gathered])
def test_a_replay_calls_the_step_that_failed_and_repeats_no_other(resilient, start, together):
    services = [Service(1), Service(KeyError("sku"), 2), Service(3)]
    result = start(lambda: together(*(step.arun(str(n), slowly(s)) for n, s in enumerate(services))))
    resilient.drain()
    resilient.letter()
    DeadLetter.objects.all().replay()
    resilient.drain()
    assert (resilient.job().state, [service.calls for service in services]) == ("succeeded", [1, 2, 1])
    assert result.get() == [1, 2, 3]


def test_a_plain_body_that_runs_its_own_task_group_is_treated_alike(resilient, start):
    def fail():
        raise ExceptionGroup("mine", [KeyError("other"), StepFailed("a", reason="exhausted")])

    start(fail)
    resilient.drain()
    letter = resilient.letter()
    assert (letter.reason, "KeyError('other')" in letter.traceback) == ("exhausted", True)


def test_a_step_that_times_out_in_a_group_is_a_timeout_letter(resilient, start):
    hasty = Policy("grouped-hasty", timeout=0.05, max_attempts=1)
    start(lambda: grouped(step.arun("a", lambda: asyncio.sleep(30), policy=hasty)))
    resilient.drain()
    assert resilient.letter().reason == "timeout"


def test_a_misused_step_in_a_group_is_named(resilient, start):
    start(lambda: grouped(step.arun("a", int), step.arun("a", int)))
    resilient.drain()
    letter = resilient.letter()
    assert (letter.reason, "reached twice" in letter.error_message) == ("permanent", True)


def test_ignore_in_a_group_makes_no_letter(resilient, start):
    start(lambda: grouped(raising(Ignore())))
    resilient.drain()
    assert resilient.letters() == []


def test_ignore_does_not_hide_an_error_beside_it(resilient, start):
    start(lambda: grouped(raising(Ignore()), raising(KeyError("sku"))))
    resilient.drain()
    assert "KeyError" in resilient.letter().traceback


@pytest.mark.parametrize(
    ("ask", "cause"),
    [(lambda: task.retry(countdown=5), "retry"), (lambda: Reject(requeue=True), "requeue")],
    ids=["retry", "reject"],
)
def test_a_request_for_another_run_is_found_in_a_group(resilient, start, ask, cause):
    is_first = Service(True, False)

    async def member():
        if is_first():
            raise ask()

    start(lambda: grouped(member()))
    resilient.drain()
    job = resilient.job()
    assert (job.state, [entry.cause for entry in job.history]) == ("succeeded", [cause])


def test_the_bodys_except_star_may_compensate(resilient, start):
    refund = Service()

    async def body():
        try:
            await grouped(step.arun("ship", Service(PermanentError())))
        except* StepFailed:
            await step.arun("refund", refund)
            raise

    start(body)
    resilient.drain()
    assert (resilient.letter().reason, refund.calls) == ("permanent", 1)


@pytest.mark.parametrize("order", [1, -1])
def test_a_step_in_a_thread_is_not_repeated_when_its_neighbour_fails(resilient, start, order):
    mail, charge = Service("sent"), Service(ConnectionError(), ConnectionError(), "paid")
    steps = [("mail", lambda: time.sleep(0.1) or mail()), ("charge", lambda: time.sleep(0.03) or charge())]
    result = start(lambda: gathered(*(asyncio.to_thread(step.run, *each) for each in steps[::order])))
    resilient.drain()
    assert (result.get()[::order], mail.calls, charge.calls) == (["sent", "paid"], 1, 3)
