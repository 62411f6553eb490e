"""`Cancelled`: cancelling a job with steps, and its deadline."""

import asyncio
import time
from contextlib import suppress

import pytest
from celery import current_app, shared_task

from celery_resilient import Cancelled, Policy, ResilientTask, StepFailed, step
from celery_resilient.celery.simulated import Killed
from celery_resilient.core.decision import Cause
from celery_resilient.core.records import Interruption
from django_celery_resilient.models import DeadLetter, Job, RetryPolicy
from django_celery_resilient.operations import gates
from tests.steps import scripted
from tests.steps.scripted import Service
from tests.workflows.tasks import DAY, broken, do, double, order, ran, slow


@shared_task(base=ResilientTask)
def cancels_its_parent():
    Job.objects.filter(parent=None).cancel()
    return do("ship", "shipped")


@shared_task(base=ResilientTask, policy=Policy("workflows-first-step"))
def dies_in_its_first_step():
    def charge():
        do("charge")
        if len(ran) == 1:
            Job.objects.cancel()
            raise Killed(Interruption(Cause.CRASH, "killed"))

    step.run("charge", charge)
    refunding(lambda: step.run("ship", lambda: do("ship")))


def refunding(work, refund=lambda: do("refund")):
    try:
        return work()
    except (StepFailed, Cancelled) as stopped:
        step.run("refund", refund)
        ran.append((stopped.key, stopped.reason))
        raise


def charged(work, **options):
    return lambda: [step.run("charge", lambda: do("charge")), refunding(work, **options)]


def with_deadline(seconds):
    RetryPolicy.objects.create(name=scripted.task.policy.name, deadline=seconds)


@pytest.mark.parametrize("within_a_step", [False, True])
@pytest.mark.parametrize(("force", "after"), [(False, ["refund", ("2", "cancelled")]), (True, [])])
def test_a_running_job_stops_before_its_next_step(resilient, start, within_a_step, force, after):
    def work():
        step.run("1", lambda: within_a_step and resilient.cancel(force=force))
        if not within_a_step:
            resilient.cancel(force=force)
        step.run("2", lambda: do(2))

    result = start(charged(work))
    resilient.drain()
    assert (ran, resilient.job().state, result.state) == (["charge", *after], "cancelled", "REVOKED")


@pytest.mark.parametrize(
    "wait",
    [
        lambda: step.delay("wait", DAY),
        lambda: step.poll("wait", bool, interval=DAY),
        lambda: step.wait_for("wait"),
        lambda: step.run("wait", Service(ConnectionError())),
    ],
)
@pytest.mark.parametrize("as_it_begins", [False, True])
def test_a_waiting_job_wakes_to_compensate(resilient, start, wait, as_it_begins):
    def work():
        try:
            wait()
        finally:
            if as_it_begins:
                resilient.cancel()

    start(charged(work))
    resilient.advance()
    assert resilient.cancel() == (not as_it_begins)
    resilient.advance()
    assert (ran, resilient.job().state) == (["charge", "refund", ("wait", "cancelled")], "cancelled")


def test_a_job_with_no_finished_step_is_cancelled_at_once(resilient, start):
    start(lambda: refunding(lambda: step.wait_for("go")))
    resilient.drain()
    assert (resilient.cancel(), resilient.job().state, ran) == (1, "cancelled", [])


def test_a_plain_job_that_is_cancelled_as_it_runs_gets_no_other_attempt(resilient, start):
    service = Service(ConnectionError())
    start(lambda: [resilient.cancel(), service()])
    resilient.advance()
    assert (resilient.job().state, service.calls) == ("cancelled", 1)


def test_a_job_that_only_snoozes_after_its_steps_is_cancelled_too(resilient, start):
    start(charged(lambda: scripted.task.snooze(DAY)))
    resilient.advance()
    resilient.cancel()
    resilient.advance()
    assert resilient.job().state == "cancelled"


def test_cancelled_comes_from_the_same_step_while_the_compensation_retries_and_waits(resilient, start):
    refund, keys = Service(ConnectionError(), None), set()

    def body():
        step.run("charge", int)
        try:
            step.wait_for("approval")
        except Cancelled as cancelled:
            keys.add(cancelled.key)
            step.run("refund", refund)
            step.delay("pause", DAY)
            step.call("tell", double.s(1))
            raise

    resilient.rerun_after_every_step()
    start(body)
    resilient.drain()
    resilient.cancel()
    resilient.signal("approval")
    resilient.drain()
    assert (keys, refund.calls, ran, resilient.job().state) == ({"approval"}, 2, [1], "cancelled")


@pytest.mark.parametrize("goes_on", [False, True])
def test_swallowing_it_runs_no_step_outside_the_block_and_the_job_is_still_cancelled(
    resilient, start, goes_on
):
    def body():
        step.run("charge", resilient.cancel)
        with suppress(Cancelled):
            step.run("pack", lambda: do("pack"))
        return goes_on and step.run("ship", lambda: do("ship"))

    start(body)
    resilient.drain()
    assert (ran, resilient.job().state) == ([], "cancelled")


def test_a_failed_compensation_is_a_letter_whose_replay_finishes_it(resilient):
    broken.add("refund")
    order.delay([1])
    resilient.advance()
    resilient.cancel()
    resilient.drain()
    assert resilient.letter().step == "refund"
    broken.clear()
    DeadLetter.objects.replay()
    resilient.drain()
    assert (ran, resilient.job().state) == (["charge", "refund"], "cancelled")
    assert DeadLetter.objects.get().status == "resolved"


def test_cancelling_does_not_stop_the_compensation_of_a_failed_step(resilient, start):
    refund = Service(ConnectionError(), None)
    broken.add("pack")
    start(charged(lambda: step.run("pack", lambda: do("pack")), refund=refund))
    resilient.advance()
    resilient.cancel()
    resilient.drain()
    assert (refund.calls, resilient.letter().step) == (2, "pack")


def test_children_compensate_before_their_parent(resilient, start):
    start(charged(lambda: step.map("all", [slow.s(name, DAY) for name in "abc"], concurrency=1)))
    resilient.advance()
    resilient.cancel()
    resilient.advance()
    assert ran == ["charge", "a begins", "a undone", "refund", ("all", "cancelled")]
    assert set(Job.objects.values_list("state", flat=True)) == {"cancelled"}


@pytest.mark.parametrize("how", ["force", "revoke"])
def test_force_and_revoke_run_no_further_step_in_the_whole_family(resilient, start, how):
    result = start(charged(lambda: step.map("all", [slow.s(name, DAY) for name in "abc"], concurrency=1)))
    resilient.advance()
    resilient.cancel(force=True) if how == "force" else current_app.control.revoke(result.id)
    resilient.drain()
    assert (ran, set(Job.objects.values_list("state", flat=True))) == (["charge", "a begins"], {"cancelled"})


@pytest.mark.parametrize("crashes", [False, True])
def test_a_child_that_succeeds_all_the_same_is_not_refunded(resilient, start, crashes):
    if crashes:
        resilient.crash_in(cancels_its_parent)
    result = start(charged(lambda: step.call("ship", cancels_its_parent.s())))
    resilient.drain()
    assert (result.get(), "refund" in ran) == ([None, "shipped"], False)


@pytest.mark.parametrize(("force", "after"), [(False, ["refund", ("all", "cancelled")]), (True, [])])
def test_no_child_starts_if_its_parent_is_cancelled_while_it_makes_them(resilient, start, force, after):
    def signatures():
        yield double.s(1)
        resilient.cancel(force=force)

    start(charged(lambda: step.map("all", signatures())))
    resilient.drain()
    assert (ran, set(Job.objects.values_list("state", flat=True))) == (["charge", *after], {"cancelled"})


def test_a_signal_that_was_never_received_is_erased_with_its_cancelled_job(resilient, start):
    start(int)
    resilient.signal("go", "private")
    resilient.cancel()
    assert resilient.job().row.signals.get().value is None


def test_a_cancelled_child_fails_its_parents_step(resilient, start):
    start(charged(lambda: step.call("one", slow.s("a", DAY))))
    resilient.advance()
    resilient.cancel(slow)
    resilient.drain()
    assert (ran[2:], resilient.letter().reason) == (["a undone", "refund", ("one", "cancelled")], "cancelled")


def test_a_step_that_a_crash_cut_short_is_finished_first_so_that_it_can_be_undone(resilient):
    dies_in_its_first_step.delay()
    resilient.advance(1)
    assert ran == ["charge", "charge", "refund", ("ship", "cancelled")]


def test_a_crash_between_steps_lets_no_further_step_run(resilient, start):
    resilient.crash_after("1")
    start(charged(lambda: [step.run("1", resilient.cancel), step.run("2", lambda: do(2))]))
    resilient.drain()
    assert ran == ["charge", "refund", ("2", "cancelled")]


def test_an_async_body_compensates(resilient, start):
    async def body():
        await step.arun("charge", lambda: do("charge"))
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(step.await_for("go"))
        except* Cancelled:
            await step.arun("refund", lambda: do("refund"))
            raise

    start(body)
    resilient.drain()
    resilient.cancel()
    resilient.drain()
    assert (ran, resilient.job().state) == (["charge", "refund"], "cancelled")


@pytest.mark.parametrize(
    ("wait", "seconds"),
    [
        (lambda: step.delay("wait", DAY), 10),
        (lambda: step.wait_for("wait"), 110),
        (lambda: step.call("wait", slow.s("a", DAY)), 110),
    ],
)
def test_a_deadline_lets_the_body_compensate_and_then_makes_its_letter(resilient, start, wait, seconds):
    with_deadline(100)
    refund = Service(ConnectionError(), None)
    start(charged(wait, refund=refund))
    resilient.drain()
    assert (ran[-1], refund.calls, round(resilient.elapsed.total_seconds())) == (
        ("wait", "deadline"),
        2,
        seconds,
    )
    assert (resilient.letter().reason, resilient.letter().step) == ("deadline", "wait")


def test_a_deadline_that_passes_in_a_pause_reaches_the_body(resilient, start):
    with_deadline(100)
    start(charged(lambda: step.delay("wait", 10)))
    resilient.advance()
    gates.pause(
        policy=scripted.task.policy.name, until=resilient.now.replace(year=resilient.now.year + 1, day=1)
    )
    resilient.drain()
    assert (ran[1:], resilient.letter().reason) == (["refund", ("wait", "deadline")], "deadline")


def test_a_deadline_that_interrupts_code_between_steps_reaches_the_body(resilient, start):
    def work():
        if len(ran) == 1:
            do("slow")
            resilient._fleet.skip(1)
            time.sleep(30)
        step.run("ship", lambda: do("ship"))

    with_deadline(0.2)
    start(charged(work))
    resilient.drain()
    assert (ran[2:], resilient.letter().reason) == (["refund", ("ship", "deadline")], "deadline")
