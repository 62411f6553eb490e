"""Replaying a parent, or one of its children."""

import pytest
from celery import shared_task

from celery_resilient import ResilientTask, step
from django_celery_resilient.models import DeadLetter, Job, RetryPolicy
from django_celery_resilient.operations import letters
from tests.steps import scripted
from tests.workflows.tasks import DAY, broken, do, double, order, ran, slow


@shared_task(base=ResilientTask)
def middle():
    return step.map("all", [double.s(n) for n in range(4)], concurrency=1)


@shared_task(base=ResilientTask, replayable=False)
def payout():
    return do("payout")


@pytest.fixture(autouse=True)
def _letters_are_expected(resilient):
    resilient.allow_letters()


def letters_of(*tasks):
    return DeadLetter.objects.filter(task_name__in=[task.name for task in tasks])


@pytest.mark.parametrize("chosen", [[double], [middle], [scripted.task], [double, middle, scripted.task]])
def test_replaying_any_of_a_family_resumes_all_and_repeats_no_success(resilient, start, chosen):
    broken.add(1)
    result = start(lambda: step.call("middle", middle.s()))
    resilient.drain()
    assert (len(resilient.letters()), ran) == (3, [0])
    broken.clear()
    assert letters_of(*chosen).replay() == len(chosen)
    resilient.drain()
    assert (result.get(), ran, Job.objects.count()) == ([0, 2, 4, 6], [0, 1, 2, 3], 6)
    assert set(DeadLetter.objects.values_list("status", flat=True)) == {"resolved"}


def test_a_child_that_is_replayed_while_its_siblings_run_spares_the_parent_its_failure(resilient, start):
    broken.add(1)
    result = start(lambda: step.map("all", [slow.s("a", DAY), double.s(1), double.s(2)], concurrency=2))
    resilient.advance(60)
    broken.clear()
    letters_of(double).replay()
    resilient.drain()
    assert result.get() == ["a", 2, 4]


def test_editing_a_childs_arguments_resumes_its_parent(resilient):
    broken.add(1)
    result = middle.delay()
    resilient.drain()
    assert letters.edit_arguments(letters_of(double).get(), [50], {}) == 1
    resilient.drain()
    assert result.get() == [0, 100, 4, 6]


@pytest.mark.parametrize("chosen", [double, order])
def test_a_parent_that_compensated_starts_over_with_new_children(resilient, chosen):
    broken.add(2)
    result = order.delay([1, 2])
    resilient.signal("approval")
    resilient.drain()
    broken.clear()
    letters_of(chosen).replay()
    resilient.signal("approval", "again")
    resilient.drain()
    assert (result.get()[0], ran) == ("again", ["charge", 1, "refund", "charge", 1, 2, "ship"])
    assert letters_of(double).get().status == "discarded"


def test_a_child_is_not_replayed_under_a_parent_that_is_compensating(resilient, start):
    def body():
        try:
            step.call("one", double.s(1))
        finally:
            step.wait_for("refunded")

    broken.add(1)
    start(body)
    resilient.drain()
    assert letters_of(double).replay() == 0


def test_a_discarded_child_is_made_anew_by_its_parents_replay(resilient):
    broken.add(1)
    result = middle.delay()
    resilient.drain()
    broken.clear()
    letters_of(double).discard()
    letters_of(middle).replay()
    resilient.drain()
    assert (result.get(), ran) == ([0, 2, 4, 6], [0, 1, 2, 3])


def test_children_that_a_deadline_cancelled_are_made_anew_by_a_replay(resilient, start):
    RetryPolicy.objects.create(name=scripted.task.policy.name, deadline=100)
    result = start(lambda: step.map("all", [slow.s("a", 60), slow.s("b", 60)], concurrency=1))
    resilient.drain()
    assert (resilient.letter().reason, ran) == ("deadline", ["a begins", "a ends", "b begins", "b undone"])
    DeadLetter.objects.replay()
    resilient.drain()
    assert (result.get(), ran[4:]) == (["a", "b"], ["b begins", "b ends"])


def test_a_child_that_is_not_replayable_runs_again_by_no_replay_of_its_parent(resilient, start):
    broken.add("payout")
    start(lambda: step.call("pay", payout.s()))
    resilient.drain()
    assert DeadLetter.objects.replay() == letters.replay(DeadLetter.objects.all(), start_over=True) == 0


def test_a_parent_resumes_past_a_child_that_is_not_replayable_but_does_not_start_over(resilient, start):
    broken.add(1)
    result = start(lambda: [step.call("pay", payout.s()), step.call("one", double.s(1))])
    resilient.drain()
    broken.clear()
    assert letters.replay(letters_of(scripted.task), start_over=True) == 0
    assert letters_of(scripted.task).replay() == 1
    resilient.drain()
    assert (result.get(), ran) == ([None, 2], ["payout", 1])


def test_discarding_a_parent_cancels_the_children_that_never_started(resilient):
    broken.add(1)
    middle.delay()
    resilient.drain()
    letters_of(middle).discard()
    resilient.drain()
    assert [each.state for each in resilient.job().children("all")] == [
        "succeeded",
        "dead",
        *["cancelled"] * 2,
    ]
