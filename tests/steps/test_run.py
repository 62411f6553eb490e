"""`step.run`: saved values, attempts of its own, failure, compensation and replay."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from unittest import mock

import pytest
from celery import chain, chord, shared_task
from django.contrib.auth.models import Group
from django.db import transaction
from django.db.backends.utils import CursorWrapper

from celery_resilient import (
    Breaker,
    PermanentError,
    Policy,
    ResilientTask,
    StepError,
    StepFailed,
    TrackedTask,
    TransientError,
    step,
)
from celery_resilient.steps import engine, entering
from django_celery_resilient.models import DeadLetter, RetryPolicy, Step
from django_celery_resilient.operations import letters
from tests.steps.scripted import Service, number_of, task

DOWN, REFUSED = ConnectionError("down"), PermanentError("card declined")


def test_a_retry_resumes_after_the_last_finished_step(resilient, start):
    first, second = Service(1), Service(DOWN, 2)
    result = start(lambda: [step.run("a", first), step.run("b", second)])
    resilient.drain()
    assert (result.get(), first.calls, second.calls) == ([1, 2], 1, 2)


def test_every_run_sees_the_same_decoded_value(resilient, start):
    seen, when = [], datetime(2030, 1, 1, tzinfo=UTC)
    resilient.rerun_after_every_step()

    def body():
        seen.append(step.run("a", lambda: (when, Decimal("1.10"), {1: b"x"})))
        step.run("b", int)

    start(body)
    start(body)
    resilient.drain()
    assert seen == [[when, Decimal("1.10"), {"1": b"x"}]] * 4


def test_a_value_is_decoded_on_the_run_that_made_it(resilient, start):
    result = start(lambda: type(step.run("a", lambda: (1, 2))).__name__)
    resilient.drain()
    assert result.get() == "list"


def test_each_step_has_its_own_attempts_and_idempotency_key(resilient, start):
    first, second, outside = Service(DOWN, DOWN, 1), Service(DOWN, DOWN, 2), Service()
    start(lambda: [outside(), step.run("a", first), step.run("b", second)])
    resilient.drain()
    assert resilient.job().waits == [10, 20, 10, 20]
    assert len({*first.keys, *second.keys, *outside.keys}) == 3


def test_a_step_follows_its_own_policy_and_the_admins_override_of_it(resilient, start):
    Policy("steps-own", max_attempts=9, delay=1, backoff="fixed", jitter="none")
    RetryPolicy.objects.create(name="steps-own", max_attempts=5)
    start(lambda: step.run("a", Service(DOWN), policy="steps-own"))
    resilient.drain()
    letter = resilient.letter()
    assert (letter.reason, letter.step, letter.error_type) == ("exhausted", "a", "ConnectionError")
    assert resilient.job().waits == [1] * 4


def test_a_step_times_out_under_its_own_policy(resilient, start):
    hasty = Policy("steps-hasty", timeout=0.05, max_attempts=2)
    start(lambda: step.run("slow", lambda: time.sleep(30), policy=hasty))
    resilient.drain()
    letter = resilient.letter()
    assert (letter.reason, letter.step, letter.timed_out) == ("timeout", "slow", True)


def test_a_steps_breaker_holds_other_jobs_at_that_step(resilient, start):
    guarded = Policy("steps-guarded", delay=1, breaker=Breaker(failures=2, cooldown=600))
    before, service = Service(), Service(DOWN, DOWN, "up")
    results = [
        start(lambda: [step.run("a", before), step.run("b", service, policy=guarded)]) for _ in range(4)
    ]
    resilient.advance(599)
    assert (before.calls, service.calls) == (4, 2)
    resilient.drain()
    assert [result.get() for result in results] == [[None, "up"]] * 4
    assert before.calls == 4


def test_the_jobs_deadline_ends_a_step_that_would_wait_past_it(resilient, start):
    RetryPolicy.objects.create(name=task.policy.name, deadline=15)
    start(lambda: step.run("a", Service(DOWN)))
    resilient.drain()
    assert resilient.letter().reason == "deadline"


def test_a_wait_stands_even_if_the_body_swallows_it(resilient, start):
    service, later = Service(DOWN, 1), Service()

    def body():
        with suppress(BaseException):
            step.run("a", service)
        step.run("b", later)

    start(body)
    resilient.advance()
    assert (resilient.job().state, later.calls) == ("waiting", 0)


@pytest.mark.parametrize(
    "ask", [lambda: task.retry_later("not in stock"), lambda: task.retry(countdown=10, throw=False)]
)
def test_a_step_that_asks_for_another_attempt_is_not_finished(resilient, start, ask):
    service = Service(False, True)
    result = start(lambda: step.run("a", lambda: service() or (ask() and None)))
    resilient.drain()
    assert (result.get(), resilient.job().waits) == (True, [10])


def test_the_refusal_of_a_retry_inside_a_step_is_final(resilient, start):
    start(lambda: step.run("a", lambda: task.retry(exc=DOWN, max_retries=1, countdown=1)))
    resilient.drain()
    assert (resilient.letter().reason, resilient.job().waits) == ("exhausted", [1])


def order(reserve, charge, release):
    step.run("reserve", reserve)
    try:
        return step.run("charge", charge)
    except StepFailed:
        step.run("release", release)
        raise


def test_a_failure_is_saved_so_that_compensation_can_wait(resilient, start):
    charge, release = Service(REFUSED, "paid"), Service(DOWN, None)
    start(lambda: order(Service(), charge, release))
    resilient.drain()
    letter = resilient.letter()
    assert (charge.calls, release.calls) == (1, 2)
    assert (letter.reason, letter.step) == ("permanent", "charge")
    assert "card declined" in letter.error_message


def test_a_body_that_handles_a_failed_step_succeeds(resilient, start):
    def body():
        try:
            step.run("a", Service(REFUSED))
        except StepFailed as failed:
            return failed.key, failed.error_type, failed.message, isinstance(failed.__cause__, PermanentError)

    result = start(body)
    resilient.drain()
    assert result.get() == ["a", "celery_resilient.errors.PermanentError", "card declined", True]


@pytest.mark.parametrize(
    ("how", "calls"),
    [({}, [1, 1, 2]), ({"from_step": "b"}, [1, 2, 2]), ({"start_over": True}, [2, 2, 2])],
)
def test_a_replay_keeps_the_finished_steps_that_it_is_not_told_to_drop(resilient, start, how, calls):
    services = {"a": Service(), "b": Service(), "c": Service(REFUSED, None)}
    start(lambda: [step.run(key, service) for key, service in services.items()])
    resilient.drain()
    resilient.letter()
    letters.replay(DeadLetter.objects.all(), **how)
    resilient.drain()
    assert [service.calls for service in services.values()] == calls
    assert resilient.job().state == "succeeded"


def test_a_replay_gives_the_failed_step_fresh_attempts_and_the_same_key(resilient, start):
    service = Service(*[DOWN] * 5, "up")
    result = start(lambda: step.run("a", service))
    resilient.drain()
    resilient.letter()
    DeadLetter.objects.all().replay()
    resilient.drain()
    assert (result.get(), len(set(service.keys))) == ("up", 1)


def test_a_replay_after_compensation_starts_over_with_new_keys(resilient, start):
    reserve, charge, release = Service(), Service(REFUSED, "paid"), Service()
    result = start(lambda: order(reserve, charge, release))
    resilient.drain()
    resilient.letter()
    DeadLetter.objects.all().replay()
    resilient.drain()
    assert (result.get(), len(set(reserve.keys)), release.calls) == ("paid", 2, 1)


def test_a_replay_does_not_blame_a_handled_step_for_a_later_error(resilient, start):
    charge, after = Service(), Service(REFUSED, None)

    def body():
        with suppress(StepFailed):
            step.run("optional", Service(REFUSED))
        step.run("charge", charge)
        after()

    start(body)
    resilient.drain()
    resilient.letter()
    DeadLetter.objects.all().replay()
    resilient.drain()
    assert (resilient.job().state, charge.calls) == ("succeeded", 1)


def test_a_failure_that_rolled_back_its_transaction_is_still_remembered(resilient, start):
    book = Service(REFUSED, "booked")

    def body():
        try:
            in_a_transaction(lambda: step.run("book", book, atomic=True))
        except StepFailed:
            step.run("refund", int)
        step.delay("rest", 60)

    start(body)
    resilient.drain()
    assert (resilient.job().state, book.calls) == ("succeeded", 1)


def test_success_erases_values_that_the_last_run_never_reached(resilient, start):
    is_wanted = Service(True, False)
    start(lambda: is_wanted() and [step.run("a", lambda: "private"), step.delay("rest", 60)])
    resilient.drain()
    assert (resilient.job().state, Step.objects.get(key="a").value) == ("succeeded", None)


def test_a_tracked_task_may_call_a_task_with_steps_as_a_function(resilient):
    result = calls_one_with_steps.delay()
    resilient.drain()
    assert result.get() == 7


def test_a_job_that_makes_progress_outlives_any_number_of_crashes(resilient, start):
    keys, service = "abcdef", Service()
    for key in keys:
        resilient.crash_after(key)
    start(lambda: [step.run(key, service) for key in keys])
    resilient.drain()
    assert (resilient.job().state, service.calls) == ("succeeded", 6)


def test_success_erases_the_saved_values(resilient, start):
    start(lambda: step.run("a", lambda: "private"))
    resilient.drain()
    assert list(Step.objects.values_list("key", "value")) == [("a", None)]


@shared_task(base=ResilientTask)
def with_a_step():
    return step.run("a", lambda: 7)


@shared_task(base=TrackedTask)
def calls_one_with_steps():
    return with_a_step()


def in_a_transaction(function):
    with transaction.atomic():
        function()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda: step.run("a", object), "step 'a' ran, but its value cannot be saved"),
        (lambda: step.run("a", lambda: "x" * engine.LARGEST_VALUE), "store it elsewhere"),
        (lambda: step.run("a", lambda: step.run("b", int)), "step 'b' is inside step 'a'"),
        (lambda: [step.run(int) for _ in "ab"], 'Give each its own key, as in step.run(f"send-'),
        (lambda: step.run("a", 42), "step 'a' needs a function"),
        (lambda: step.run(7, int), "key, which is text"),
        (lambda: step.delay("a", -1), "step 'a': duration must be"),
        (lambda: step.poll("a", int, max_attempts=0), "step 'a': max_attempts"),
        (lambda: in_a_transaction(lambda: step.run("a", int)), "step 'a' is inside an open transaction"),
        (lambda: in_a_transaction(lambda: step.delay("a", 1)), "step 'a' is inside an open transaction"),
    ],
)
def test_a_misused_step_is_a_letter_at_once_that_says_what_to_do(resilient, start, body, words):
    start(body)
    resilient.drain()
    assert words in resilient.letter().error_message
    assert resilient.job().waits == []


def test_a_step_outside_a_task_is_refused():
    with pytest.raises(StepError, match="step 'a' is outside a ResilientTask"):
        step.run("a", int)


def test_a_step_past_the_limit_is_refused(resilient, start, monkeypatch):
    monkeypatch.setattr(entering, "MOST_STEPS", 2)
    start(lambda: [step.run(key, int) for key in "abc"])
    resilient.drain()
    assert "step 'c' is past the limit of 2 steps" in resilient.letter().error_message


def test_a_megabyte_is_saved_and_keys_differ_by_case_and_at_any_length(resilient, start):
    values = {"a": "é" * 500_000, "A": 1, "k" * 300: 2, "k" * 301: 3, "\0": 4}
    resilient.rerun_after_every_step()
    result = start(lambda: [step.run(key, Service(value)) for key, value in values.items()])
    resilient.drain()
    assert result.get() == list(values.values())


def test_ten_thousand_steps_cost_one_write_each_and_one_query_to_resume(resilient, start):
    statements = []

    def body():
        statements.append([])
        return sum(step.run(str(number), lambda: 1) for number in range(10_000))

    execute = CursorWrapper.execute

    def note(cursor, sql, *more):
        if statements and "resilient_step" in sql:
            statements[-1].append(sql.split()[0])
        return execute(cursor, sql, *more)

    resilient.crash_after("9999")
    result = start(body)
    with mock.patch.object(CursorWrapper, "execute", note):
        resilient.drain()
    assert result.get() == 10_000
    assert len(statements[0]) <= 10_000
    assert [verb == "SELECT" for verb in statements[1]] == [True, False]  # The second erases the values.


def test_a_job_with_steps_is_a_link_of_a_chain_and_a_member_of_a_chord(resilient, start):
    def slow(value):
        return number_of(lambda: [step.delay("nap", 60), step.run("a", Service(value))][1])

    last = Service("end")
    resilient.rerun_after_every_step()
    linked = chain(task.s(slow(number_of(last))), task.s()).delay()
    gathered = chord([task.s(slow(1)), task.s(slow(2))], task.si(number_of(last))).delay()
    resilient.drain()
    assert (linked.get(), gathered.parent.get(), gathered.get(), last.calls) == ("end", [1, 2], "end", 2)


def add_group(service):
    Group.objects.create(name=f"group {service.calls}")
    return service()


def test_an_atomic_step_that_fails_leaves_no_writes(resilient, start):
    service = Service(TransientError(), None)
    start(lambda: step.run("a", lambda: add_group(service), atomic=True))
    resilient.drain()
    assert Group.objects.get().name == "group 1"


def test_an_atomic_step_is_undone_with_the_transaction_around_it(resilient, start):
    service, after = Service(), Service(DOWN, None)

    def body():
        with transaction.atomic():
            step.run("a", lambda: add_group(service), atomic=True)
            after()

    start(body)
    resilient.drain()
    assert (Group.objects.get().name, resilient.job().state) == ("group 1", "succeeded")


def test_an_atomic_step_is_not_repeated_when_a_hook_raises_after_its_commit(resilient, start):
    service = Service()
    start(
        lambda: step.run("a", lambda: [add_group(service), transaction.on_commit(Service(DOWN))], atomic=True)
    )
    resilient.drain()
    assert (Group.objects.count(), resilient.job().state) == (1, "succeeded")


@pytest.mark.django_db(transaction=True)
@pytest.mark.skipif("config.getoption('database') == 'mariadb'", reason="it defers no constraint")
def test_a_commit_that_the_database_refuses_is_the_steps_failure(resilient, start):
    dangling = Group.permissions.through(group_id=404, permission_id=404)
    start(lambda: step.run("a", dangling.save, atomic=True))
    resilient.drain()
    assert (resilient.letter().step, resilient.job().steps) == ("a", [])


async def _forgets_to_await():
    step.adelay("nap", 60)
    await step.arun("a", int)


@pytest.mark.parametrize("body", [_forgets_to_await, lambda: step.arun("nap", int) and None])
@pytest.mark.django_db(transaction=True)
def test_a_step_that_is_never_awaited_is_an_error_that_names_it(resilient, start, body):
    start(body)
    resilient.drain()
    assert "step 'nap' never ran" in resilient.letter().error_message


def test_a_failed_steps_traceback_starts_at_its_own_code(resilient, start):
    start(lambda: step.run("a", lambda: {}["sku"]))
    resilient.drain()
    own_error = resilient.letter().traceback.partition("KeyError")[0]
    assert (own_error.count('File "'), "test_run.py" in own_error) == (1, True)
