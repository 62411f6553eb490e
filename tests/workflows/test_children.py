"""`step.call` and `step.map`."""

import asyncio
import gc

import pytest
from celery import chain, shared_task
from celery.result import AsyncResult

from celery_resilient import Policy, ResilientTask, StepFailed, TrackedTask, step
from celery_resilient.core.workflows import DEEPEST, MOST_CHILDREN
from django_celery_resilient import maintenance
from django_celery_resilient.ledger import fanouts
from django_celery_resilient.models import Fanout, Job, PendingCheck
from django_celery_resilient.operations import jobs
from tests.steps import scripted
from tests.workflows.tasks import DAY, broken, do, double, ran, slow

IN_ORDER = Policy("workflows-in-order")


@shared_task
def untracked():
    pass


@shared_task(base=TrackedTask, ignore_result=True)
def tracked(size):
    return "x" * size


@shared_task(base=ResilientTask)
def unsaveable():
    return object()


@shared_task(base=ResilientTask, unique=True)
def unique(number):
    return do(number, number)


@shared_task(base=ResilientTask, bind=True)
def replaced(self):
    return self.replace(double.s(1))


@shared_task(base=ResilientTask)
def nest(depth):
    return step.call("deeper", nest.s(depth - 1)) + 1 if depth else 0


@shared_task(base=ResilientTask, policy=IN_ORDER, ordered_by="account")
def in_order(account, number, then=None):
    return step.call("between", between.s(then)) if then else do(number)


@shared_task(base=ResilientTask)
def between(account):
    return step.call("last", in_order.s(account, 0))


def states(resilient, key):
    return [child.state for child in resilient.job().children(key)]


def test_a_parent_wakes_once_for_a_map_and_gets_its_results_in_order(resilient, start, monkeypatch):
    monkeypatch.setattr(fanouts, "_WINDOW", 8)
    runs = []
    result = start(lambda: runs.append(None) or step.map("all", (double.s(n) for n in range(30))))
    resilient.drain()
    assert (result.get(), sorted(ran), len(runs)) == ([2 * n for n in range(30)], list(range(30)), 2)


def test_results_need_no_backend_whatever_their_size(resilient, start):
    result = start(lambda: [len(each) for each in step.map("all", [tracked.s(n) for n in (0, 5, 50_000)])])
    resilient.drain()
    assert result.get() == [0, 5, 50_000]


def test_a_parent_keeps_no_object_for_each_child_that_it_has_made(resilient, start):
    alive = []

    def signatures():
        for _ in range(2):
            yield from (double.s(n) for n in range(20))
            gc.collect()
            alive.append(sum(issubclass(type(each), AsyncResult) for each in gc.get_objects()))

    result = start(lambda: step.map("all", signatures()))
    resilient.drain()
    assert alive[0] == alive[1]
    assert resilient.job().children("all")[0].row.root_id == result.id


def test_an_empty_map_does_not_wait(resilient, start):
    result = start(lambda: step.map([]))
    resilient.drain()
    assert (result.get(), resilient.job().history) == ([], [])


def test_concurrency_counts_the_children_that_are_under_way(resilient, start):
    start(lambda: step.map("all", [slow.s(name, 10) for name in "abcde"], concurrency=2))
    resilient.advance(5)
    assert sorted(ran) == ["a begins", "b begins"]
    resilient.drain()
    assert (resilient.job().state, round(resilient.elapsed.total_seconds())) == ("succeeded", 30)


def test_after_a_death_no_sibling_starts_and_the_parent_waits_for_those_that_have(resilient, start):
    def body():
        try:
            step.map("all", [slow.s("a", DAY), double.s(1), double.s(2), double.s(3)])
        except StepFailed as failed:
            step.run("refund", lambda: do("refund"))
            return failed.key, failed.error_type, failed.message, failed.reason

    broken.add(1)
    result = start(body)
    resilient.drain()
    assert ran == ["a begins", "a ends", "refund"]
    assert list(result.get()) == ["all", "celery_resilient.errors.PermanentError", "1 is broken", "permanent"]
    assert states(resilient, "all") == ["succeeded", "dead", "cancelled", "cancelled"]
    assert resilient.letter().task_name == double.name


def test_return_errors_runs_them_all_and_gives_the_same_list_after_a_replay(resilient, start):
    def body():
        results = step.map("all", [double.s(n) for n in range(3)], concurrency=1, return_errors=True)
        step.wait_for("go")
        return [each.message if isinstance(each, StepFailed) else each for each in results]

    broken.add(1)
    result = start(body)
    resilient.drain()
    broken.clear()
    letter = resilient.letter()
    assert type(letter).objects.replay() == 1
    resilient.signal("go")
    resilient.drain()
    assert (result.get(), ran) == ([0, "1 is broken", 4], [0, 2, 1])


def test_crashes_among_children_and_in_the_parent_make_no_child_twice(resilient, start):
    resilient.crash_in(double, 2)
    resilient.crash_after("all")
    result = start(lambda: step.map("all", [double.s(n) for n in range(3)], concurrency=1))
    resilient.drain()
    assert (result.get(), ran, Job.objects.count()) == ([0, 2, 4], [0, 1, 1, 2], 4)


def test_a_map_that_is_cut_short_while_it_is_made_starts_no_child_and_is_made_anew(
    resilient, start, monkeypatch
):
    monkeypatch.setattr("celery_resilient.steps.children._PAGE", 2)
    faults = [ConnectionError()]

    def signatures():
        yield from (double.s(n) for n in range(5))
        if faults:
            raise faults.pop()

    result = start(lambda: step.map("all", signatures()))
    resilient.drain()
    assert (result.get(), sorted(ran), Job.objects.count()) == ([0, 2, 4, 6, 8], [0, 1, 2, 3, 4], 6)


def test_children_are_kept_until_their_parent_closes_and_then_nothing_is_left(resilient, start):
    result = start(lambda: [step.call("one", double.s(4)), step.wait_for("go")])
    resilient.advance(400 * DAY)
    jobs.prune()
    resilient.signal("go")
    resilient.drain()
    assert result.get() == [8, None]
    assert list(Job.objects.values_list("result", flat=True)) == [None, None]
    resilient.advance(400 * DAY)
    jobs.prune()
    maintenance.perform("workflows")
    assert [model.objects.count() for model in (Job, Fanout, PendingCheck)] == [0, 0, 0]


def test_a_child_that_was_erased_is_an_error_and_not_a_missing_result(resilient, start):
    start(lambda: [step.call("one", double.s(4)), step.wait_for("go")])
    resilient.drain()
    Job.objects.exclude(parent=None).update(key="ann")
    jobs.erase("ann")
    resilient.signal("go")
    resilient.drain()
    assert "'one': one of its children has been erased" in resilient.letter().error_message


def test_children_nest_to_the_stated_depth_and_no_further(resilient):
    result = nest.delay(DEEPEST)
    resilient.drain()
    assert result.get() == DEEPEST
    nest.delay(DEEPEST + 1)
    resilient.drain()
    assert all(
        f"'deeper' is past the limit of {DEEPEST}" in each.error_message for each in resilient.letters()
    )
    assert len(resilient.letters()) == DEEPEST + 1


def test_a_child_is_never_dropped_as_a_duplicate(resilient, start):
    result = start(lambda: step.map("all", [unique.s(1), unique.s(1)]))
    resilient.drain()
    assert (result.get(), ran) == ([1, 1], [1, 1])


def test_ordered_children_run_in_the_order_of_their_signatures(resilient, start):
    start(lambda: step.map("all", [in_order.s("a", n) for n in range(6)], concurrency=4))
    resilient.drain()
    assert (resilient.job().state, ran) == ("succeeded", list(range(6)))


@pytest.mark.parametrize(("account", "letters"), [("a", 2), ("b", 0)])
def test_a_child_that_would_wait_for_an_ancestors_turn_is_refused(resilient, account, letters):
    in_order.delay("a", 0, then=account)
    resilient.drain()
    assert ["'last'" in each.error_message for each in resilient.letters()] == [True] * letters
    assert ran == ([] if letters else [0])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: [double.s(1), untracked.s()], "is not tracked"),
        (lambda: [double], "needs a signature"),
        (lambda: double.s(1), "needs a list of signatures"),
        (lambda: [chain(double.s(1), double.s())], "chain cannot be a child"),
        (lambda: [double.s(1).set(countdown=5)], "no countdown"),
        (lambda: [double.s(object())], "cannot send its child"),
        (lambda: [double.s(1, 2)], "cannot send its child"),
        (lambda: [None] * (MOST_CHILDREN + 1), "limit of 100,000 children"),
    ],
)
def test_misuse_names_the_step_and_starts_no_child(resilient, start, given, message):
    start(lambda: step.map("labels", given()))
    resilient.drain()
    assert "step 'labels'" in resilient.letter().error_message
    assert message in resilient.letter().error_message
    assert ran == []


@pytest.mark.parametrize(
    ("child", "message"), [(unsaveable, "not JSON serializable"), (replaced, "replace()")]
)
def test_a_child_that_can_give_no_result_fails_its_step(resilient, start, child, message):
    start(lambda: step.call("one", child.s()))
    resilient.drain()
    assert message in resilient.letter(child).error_message
    assert resilient.letter(scripted.task).step == "one"


def test_an_async_body_awaits_signals_and_children(resilient, start):
    async def body():
        both = await asyncio.gather(step.acall(double.s(1)), step.amap([double.s(2)], concurrency=1))
        return [*both, await step.await_for("go", timeout=5)]

    resilient.rerun_after_every_step()
    result = start(body)
    resilient.signal("go", "now")
    resilient.drain()
    assert (result.get(), ran) == ([2, [4], "now"], [1, 2])


def test_in_eager_mode_children_run_in_place():
    broken.add(2)
    body = scripted.number_of(lambda: step.map([double.s(n) for n in (1, 2, 3)], return_errors=True))
    one, two, three = scripted.task.apply([body], throw=True).result
    assert (one, two.message, three) == (2, "2 is broken", 6)
