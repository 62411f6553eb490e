"""Under `task_cls`, an existing project behaves as before, plus dead letters. It has no result backend."""

from datetime import UTC, datetime, timedelta

import pytest
from celery import Celery

from celery_resilient import TrackedTask
from django_celery_resilient.models import DeadLetter, Job
from tests.project.journal import read
from tests.support.stack import eventually
from tests.worker import adopted_tasks as tasks
from tests.worker.outcomes import job_in, letter_of, replay


@pytest.fixture(scope="module", autouse=True)
def stack(open_shared_stack):
    stack = open_shared_stack(tasks, task_cls="celery_resilient:TrackedTask")
    stack.start_worker("-Q", "celery,other")
    return stack


def returned(signature):
    """With no backend, the next link is how a result gets out."""
    name = f"result of {signature.freeze().id}"
    (signature | tasks.keep.s(name)).delay()
    return eventually(lambda: read(name))[0].value


def test_a_failure_becomes_a_letter_without_a_retry_and_can_be_replayed():
    letter = letter_of(tasks.ordinary.delay("once", failures=1))
    assert (letter.error_type, len(read("once"))) == ("ConnectionError", 1)
    replay(letter)
    job_in("succeeded", pk=letter.job_id)


def test_celerys_own_tasks_and_untracked_ones_stay_out_of_the_ledger(stack):
    untracked = tasks.left_alone.delay("alone")
    assert returned(tasks.ordinary.map(["mapped"])) == [1]
    eventually(lambda: f"{untracked.id}] raised unexpected" in stack.processes[0].log)
    assert not Job.objects.filter(task_name__in=[tasks.left_alone.name, "celery.map"]).exists()


@pytest.mark.parametrize(
    ("how", "state", "runs", "reasons"),
    [
        ("ignore", "succeeded", 1, []),
        ("reject", "dead", 1, ["permanent"]),
        ("requeue", "succeeded", 2, []),
        ("expected", "failed", 1, []),
        ("expected, but retried", "dead", 2, ["exhausted"]),
    ],
)
def test_ignore_reject_and_throws_keep_their_meaning(how, state, runs, reasons):
    job = job_in(state, task_id=tasks.ends.delay(how, how).id)
    assert [letter.reason for letter in DeadLetter.objects.filter(job=job)] == reasons
    assert len(read(how)) == runs


def test_a_rate_limit_spaces_the_runs():
    sent = datetime.now(UTC).timestamp()
    for _ in range(5):
        tasks.limited.delay("limited")
    eventually(lambda: len(read("limited")) == 5)
    assert read("limited")[-1].time - sent >= 0.7  # The first one or two need not wait.


def test_an_argument_may_have_any_name():
    assert returned(tasks.echoes.s(task=1, run=2, inner=3)) == {"task": 1, "run": 2, "inner": 3}


def test_a_soft_time_limit_can_still_be_caught():
    assert returned(tasks.tidies_up.s()) == "tidied"


def test_a_message_that_expires_before_its_first_attempt_is_revoked(stack):
    past = tasks.ordinary.apply_async(["expired"], expires=datetime.now(UTC) - timedelta(seconds=1))
    parked = tasks.ordinary.apply_async(["expired"], countdown=3600, expires=1)
    job_in("cancelled", task_id=parked.id)
    assert f"Discarding revoked task: {tasks.ordinary.name}[{past.id}]" in stack.processes[0].log
    assert not read("expired")
    assert not DeadLetter.objects.filter(task_id__in=[past.id, parked.id]).exists()


def test_an_expiry_that_cuts_off_a_retry_is_a_letter_and_does_not_bind_its_replay():
    letter = letter_of(tasks.retried_too_late.apply_async(["cut off"], expires=3))
    assert (letter.reason, letter.error_type) == ("expired", "ConnectionError")
    eventually(lambda: datetime.now(UTC) > letter.job.expires_at)
    replay(letter)
    job_in("succeeded", pk=letter.job_id)


@pytest.mark.parametrize(
    ("again", "changes"),
    [
        ({}, {}),
        ({"args": ["args", ["new"]]}, {"items": ["new"]}),
        ({"queue": "other"}, {"queue": "other"}),
        ({"priority": 6}, {"priority": 6}),
        ({"kwargs": {"mark": "new"}}, {"mark": "new", "items": ["changed"]}),
    ],
    ids=lambda value: next(iter(value), "nothing"),
)
def test_retry_changes_what_it_is_asked_to_and_nothing_else(again, changes):
    name = next(iter(again), "nothing")
    result = tasks.retries.apply_async([name, []], {"again": again}, priority=3, headers={"tenant": "acme"})
    job_in("succeeded", task_id=result.id)
    sent = {"items": [], "mark": None, "queue": "celery", "priority": 3, "tenant": "acme", "retries": 1}
    assert {field: getattr(read(name)[1], field) for field in sent} == sent | changes


def test_retry_keeps_its_own_count_and_its_own_error():
    letter = letter_of(tasks.retries.delay("counted", [], again={"countdown": 0}))
    assert (letter.reason, letter.error_type) == ("exhausted", "celery.exceptions.MaxRetriesExceededError")
    assert [run.retries for run in read("counted")] == [0, 1, 2]


def test_autoretry_for_encloses_an_async_body():
    assert returned(tasks.retries_automatically.s("automatic")) == 3


@pytest.mark.parametrize("task", [tasks.postpone, tasks.postpone_async], ids=["def", "async def"])
def test_pydantic_models_are_validated_on_each_attempt_and_dumped(task):
    assert returned(task.s(task.name, {"due": "2030-05-01"})) == {"due": "2040-05-01"}
    assert letter_of(task.delay("invalid", {"due": "soon"})).error_type.endswith("ValidationError")


@pytest.mark.parametrize("last", ["succeeds", "fails"])
def test_hooks_and_signals_fire_just_as_for_a_plain_task(last):
    def events(task):
        name = f"{task.name} {last}"
        task.delay(name, last)
        eventually(lambda: [run.event for run in read(name)].count("task_postrun") == 2)
        # A plain task's retry may start before its first run has ended.
        return sorted(run.event for run in read(name))

    plain = events(tasks.plain_hooked)
    assert events(tasks.tracked_hooked) == plain
    assert {"on_retry OSError", "task_retry", "before_start"} < set(plain)


@pytest.mark.parametrize("name", tasks.ON_BASES)
def test_a_projects_own_base_runs_around_every_attempt(name):
    result = tasks.ON_BASES[name].delay(name)
    letter = letter_of(result)
    replay(letter)
    job_in("succeeded", pk=letter.job_id)
    assert (letter.error_type, [run.task_id for run in read(name)]) == ("KeyError", [result.id] * 3)
    assert len(read(f"{name} base")) == 3
    if name.startswith("Labels"):
        assert {run.tenant for run in read(f"{name} base")} == {"acme"}
    if name.startswith("Watched"):
        assert [run.error for run in read(f"{name} on_failure")] == ["Retry", "KeyError"]


def test_a_class_based_task_is_retried_and_names_its_work(stack):
    result = stack.app.tasks[tasks.Report.name].delay("weekly")
    assert job_in("succeeded", task_id=result.id).key == "report weekly"
    assert len(read("weekly")) == 2


def test_sensitive_must_list_names():
    with pytest.raises(TypeError, match="`sensitive` of pay must list parameter names"):

        @Celery(set_as_current=False).task(base=TrackedTask, sensitive=True, shared=False, lazy=False)
        def pay():
            pass
