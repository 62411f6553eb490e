"""`task.chunks()`."""

import pytest
from celery import shared_task, signature
from celery.exceptions import Ignore
from kombu.utils import json
from pydantic import BaseModel

from celery_resilient import PermanentError, ResilientTask, StepFailed, step
from django_celery_resilient.models import Circuit, DeadLetter, Job, Pause
from tests.starting.tasks import calls, script, steady, tenanted, tracked, untracked, values

DOWN, REFUSED = ConnectionError("down"), PermanentError("refused")
FIVE = [(1,), (2,), (3,), (4,), (5,)]


@pytest.mark.parametrize("task", [steady, tracked, untracked])
def test_the_result_has_celerys_shape(resilient, task):
    result = task.chunks(iter(FIVE), 2).delay()
    resilient.drain()
    assert result.get() == [[1, 2], [3, 4], [5]]


def test_each_chunk_is_a_job_of_the_task_on_its_queue(resilient, routed, caplog):
    routed.chunks(FIVE, 2)()
    resilient.drain()
    assert (
        list(Job.objects.values_list("task_name", "queue", "policy"))
        == [(steady.name, "orders", steady.policy.name)] * 3
    )
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_it_works_as_a_group_and_after_being_serialised(resilient):
    sent = signature(json.loads(json.dumps(steady.chunks(FIVE, 2))))
    result = sent.group().skew(start=10, step=10).apply_async()
    resilient.advance(20)
    assert values() == [1, 2, 3, 4]
    resilient.drain()
    assert result.get() == [[1, 2], [3, 4], [5]]


@shared_task
def total(parts):
    return sum(map(sum, parts))


def test_its_group_may_head_a_chord(resilient):
    script[2] = [DOWN]
    result = (steady.chunks(FIVE, 2).group() | total.s()).delay()
    resilient.drain()
    assert result.get() == 15


def test_only_the_failing_chunk_runs_again_from_the_item_that_failed(resilient):
    script[2] = [DOWN]
    result = steady.chunks(FIVE, 3).delay()
    resilient.drain()
    assert (values(), result.get()) == ([1, 2, 4, 5, 2, 3], [[1, 2, 3], [4, 5]])


def test_each_item_has_its_own_attempts_and_idempotency_key(resilient):
    script.update({value: [DOWN] * 4 for value in (1, 2)})
    steady.chunks(FIVE[:2], 2).delay()
    resilient.drain()
    assert [attempt for _, attempt, _ in calls] == [1, 2, 3, 4, 5] * 2
    assert len({(value, key) for value, _, key in calls}) == len({key for *_, key in calls}) == 2


@pytest.mark.parametrize("task", [steady, tracked])
def test_only_that_chunk_is_a_letter_and_its_replay_resumes(resilient, task):
    script[2] = [REFUSED]
    result = task.chunks(FIVE, 3).delay()
    resilient.drain()
    letter = resilient.letter()
    assert (letter.task_name, letter.step) == (task.name, "item 2")
    assert letter.error_type.endswith("PermanentError")
    DeadLetter.objects.all().replay()
    resilient.drain()
    assert (values(), result.get()) == ([1, 2, 4, 5, 2, 3], [[1, 2, 3], [4, 5]])


def test_each_item_has_the_tasks_own_retries(resilient):
    script.update({1: [KeyError()], 2: [KeyError()], 3: [KeyError(), KeyError()]})
    tracked.chunks(FIVE, 5).delay()
    resilient.drain()
    assert (values(), resilient.job().waits) == ([1, 1, 2, 2, 3, 3], [7, 7, 7])
    assert (resilient.letter().reason, resilient.letter().step) == ("exhausted", "item 3")


def test_a_retry_with_new_arguments_changes_only_its_item(resilient):
    script[2] = [lambda: steady.retry(args=(), kwargs={"value": 20}, countdown=1)]
    result = steady.chunks(FIVE, 5).delay()
    resilient.drain()
    assert (values(), result.get()) == ([1, 2, 20, 3, 4, 5], [[1, 20, 3, 4, 5]])


@pytest.mark.parametrize(
    ("action", "value"),
    [(Ignore(), None), (lambda: steady.snooze(5), 2), (lambda: steady.retry_later("later"), 2)],
)
def test_an_items_control_flow_spares_the_others(resilient, action, value):
    script[2] = [action]
    result = steady.chunks(FIVE[:3], 3).delay()
    resilient.drain()
    assert (result.get(), values().count(1)) == ([[1, value, 3]], 1)


def test_an_item_cannot_replace_its_chunk(resilient):
    script[1] = [lambda: steady.replace(steady.s(9))]
    steady.chunks(FIVE, 5).delay()
    resilient.drain()
    assert "other items" in resilient.letter().error_message


@shared_task(base=ResilientTask)
def stepped(value, compensates=False):
    step.run(lambda: steady.run(f"reserve {value}"))
    step.delay(60)
    try:
        return step.run("charge", lambda: steady.run(f"charge {value}"))
    except StepFailed:
        if compensates:
            step.run("release", lambda: steady.run(f"release {value}"))
        raise


@pytest.mark.parametrize(
    ("compensates", "afterwards"), [(False, ["charge 2"]), (True, ["release 2", "reserve 2", "charge 2"])]
)
def test_items_may_have_steps_of_their_own(resilient, compensates, afterwards):
    script["charge 2"] = [REFUSED]
    resilient.crash_after("item 1/charge")
    result = stepped.chunks([(1, compensates), (2, compensates)], 2).delay()
    resilient.drain()
    assert resilient.letter().step == "item 2/charge"
    DeadLetter.objects.all().replay()
    resilient.drain()
    assert values() == ["reserve 1", "charge 1", "reserve 2", "charge 2", *afterwards]
    assert result.get() == [["charge 1", "charge 2"]]


def test_rerunning_after_every_step_finds_no_fault_in_a_chunk(resilient):
    resilient.rerun_after_every_step()
    stepped.chunks(FIVE[:2], 2).delay()
    resilient.drain()
    assert values() == ["reserve 1", "charge 1", "reserve 2", "charge 2"]


class Order(BaseModel):
    number: int


@shared_task(base=ResilientTask, pydantic=True)
async def validated(order: Order):
    return await step.arun("a", lambda: order.number)


def test_each_item_goes_through_the_tasks_own_wrappers(resilient):
    result = validated.chunks([({"number": 1},), ({"number": 2},)], 2).delay()
    resilient.drain()
    assert result.get() == [[1, 2]]


def test_the_secrets_of_items_are_masked(resilient):
    script[1] = [PermanentError("bad login hunter2-hunter2")]
    steady.chunks([(1, "hunter2-hunter2")], 1).delay()
    resilient.drain()
    letter = resilient.letter()
    assert "hunter2" not in letter.arguments + letter.error_message + letter.traceback


@pytest.mark.parametrize(
    ("items", "size", "words"),
    [(FIVE, 0, "1 to 100,000 items"), ([1, 2], 2, r"write \(1,\)"), ([(1,), (1, 2, 3)], 2, "positional")],
)
def test_a_wrong_call_is_refused_in_the_caller(resilient, items, size, words):
    with pytest.raises((TypeError, ValueError), match=words):
        steady.chunks(items, size).delay()


def test_a_paused_partition_holds_the_chunk_at_its_item(resilient):
    pause = Pause.objects.create(partition="tenant-3")
    result = tenanted.chunks(FIVE, 5).delay()
    resilient.advance(60)
    assert (values(), *Job.objects.values_list("state", "partition")) == ([1, 2], ("held", "tenant-3"))
    pause.delete()
    resilient.drain()
    assert (result.get(), values()) == ([[1, 2, 3, 4, 5]], [1, 2, 3, 4, 5])


def test_an_items_failure_opens_only_its_own_partitions_breaker(resilient):
    script[2] = [DOWN]
    result = tenanted.chunks(FIVE, 2).delay()
    resilient.advance(60)
    assert (values(), Circuit.objects.get(state="open").partition) == ([1, 2, 3, 4, 5], "tenant-2")
    resilient.drain()
    assert (result.get(), Circuit.objects.filter(state="open").count()) == ([[1, 2], [3, 4], [5]], 0)


def test_the_letter_has_the_partition_of_the_item_that_failed(resilient):
    script[4] = [REFUSED]
    tenanted.chunks(FIVE, 5).delay()
    resilient.drain()
    assert resilient.letter().partition == "tenant-4"


@pytest.mark.parametrize("item", ["ab", b"ab", {"value": 1}])
def test_an_item_that_would_be_taken_apart_is_refused(item):
    with pytest.raises(TypeError, match="one call's arguments"):
        steady.chunks([item], 2).group()


def test_a_chunk_starts_in_the_partition_of_its_first_item(resilient):
    tenanted.chunks(FIVE, 3).group().apply_async(countdown=60)
    resilient.advance()
    assert sorted(Job.objects.values_list("partition", flat=True)) == ["tenant-1", "tenant-4"]
