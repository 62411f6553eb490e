"""`step.delay` and `step.poll`, and the forms that an async body awaits."""

import asyncio
from datetime import timedelta

import pytest
from django.contrib.auth.models import Group

from celery_resilient import PermanentError, Policy, StepFailed, TransientError, step
from tests.steps.scripted import Service

DAY = 86400


def test_a_sleep_says_until_when_and_spends_no_attempt(resilient, start):
    after = Service()
    until = resilient.now + timedelta(days=3)
    result = start(lambda: [step.delay("nap", timedelta(days=3)), after()])
    resilient.advance(3 * DAY - 1)
    assert (after.calls, result.state) == (0, "RETRY")
    assert resilient.job().history[0].why == f"step 'nap': sleeps until {until.isoformat()}"
    resilient.advance(1)
    assert (after.calls, resilient.job().attempts) == (1, 1)


def test_a_finished_sleep_is_not_slept_again_by_a_retry(resilient, start):
    after = Service(ConnectionError(), None)
    start(lambda: [step.delay("nap", DAY), step.delay("none", 0), after()])
    resilient.drain()
    assert resilient.job().waits == [DAY, 10]


def test_a_poll_asks_at_its_interval_and_saves_the_true_answer(resilient, start):
    shipped = Service(None, ConnectionError(), False, "parcel 7")
    resilient.rerun_after_every_step()
    result = start(lambda: step.poll("shipped", shipped, interval=timedelta(hours=2)))
    resilient.drain()
    assert (result.get(), shipped.calls, resilient.job().waits) == ("parcel 7", 4, [7200] * 3)


@pytest.mark.parametrize(
    ("answer", "calls", "reason"),
    [(False, 5, "exhausted"), (PermanentError(), 1, "permanent"), (KeyError(), 1, "unknown_error")],
)
def test_a_poll_fails_when_it_runs_out_and_at_once_on_a_final_error(resilient, start, answer, calls, reason):
    shipped = Service(answer)

    def body():
        try:
            step.poll("shipped", shipped, interval=1, max_attempts=5)
        except StepFailed as failed:
            return failed.reason

    result = start(body)
    resilient.drain()
    assert (result.get(), shipped.calls) == (reason, calls)


def awaitable(service):
    async def call():
        await asyncio.sleep(0)
        return service()

    return call


def test_a_plain_body_may_have_async_steps(resilient, start):
    service = Service(ConnectionError(), 1)
    result = start(lambda: [step.run("a", awaitable(service)), step.poll("b", awaitable(service))])
    resilient.drain()
    assert result.get() == [1, 1]


@pytest.mark.parametrize("reruns", [False, True])
def test_an_async_body_awaits_every_kind_of_step(resilient, start, reruns):
    first, second, ready = Service(ConnectionError(), 1), Service(2), Service(False, 3)

    async def body():
        values = [await step.arun(awaitable(first)), await step.arun(second)]
        await step.adelay(DAY)
        return [*values, await step.apoll(awaitable(ready), interval=5)]

    if reruns:
        resilient.rerun_after_every_step()
    result = start(body)
    resilient.drain()
    assert (result.get(), resilient.job().waits) == ([1, 2, 3], [10, DAY, 5])
    assert (len(set(first.keys)), second.calls) == (1, 1)


async def gathered(*steps):
    return await asyncio.gather(*steps)


async def grouped(*steps):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in steps]
    return [each.result() for each in tasks]


@pytest.mark.parametrize("together", [gathered, grouped])
def test_steps_awaited_together_each_finish_once(resilient, start, together):
    services = [Service(1), Service(ConnectionError(), 2), Service(3)]
    result = start(lambda: together(*(step.arun(str(n), awaitable(s)) for n, s in enumerate(services))))
    resilient.drain()
    assert (result.get(), [service.calls for service in services]) == ([1, 2, 3], [1, 2, 1])


def test_an_async_step_is_cancelled_at_its_timeout(resilient, start):
    async def body():
        await step.arun(
            "a", lambda: asyncio.sleep(30), policy=Policy("async-hasty", timeout=0.05, max_attempts=1)
        )

    start(body)
    resilient.drain()
    assert resilient.letter().reason == "timeout"


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("run", [step.run, step.arun])
def test_an_async_atomic_step_shares_its_transaction_with_the_orm(resilient, start, run):
    service = Service(TransientError(), None)

    async def write():
        await Group.objects.acreate(name=str(service.calls))
        service()

    start(lambda: run("a", write, atomic=True))
    resilient.drain()
    assert Group.objects.get().name == "1"


def test_a_blocking_step_in_an_async_body_names_the_form_to_await(resilient, start):
    async def body():
        step.run("a", int)

    start(body)
    resilient.drain()
    assert "await step.arun" in resilient.letter().error_message
