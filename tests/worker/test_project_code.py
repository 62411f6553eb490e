"""A job keeps its context, its steps and its labels, whatever a project's code does on a real worker."""

import json
import uuid
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
from celery import signals
from django.db import connection, transaction
from django.utils import timezone

from celery_resilient import Policy
from celery_resilient.core.text import digest
from django_celery_resilient import times
from django_celery_resilient.models import Circuit, Job, Step
from django_celery_resilient.operations import jobs
from tests.project.journal import read
from tests.steps import keyed_job
from tests.support.stack import eventually
from tests.worker import project_tasks as tasks
from tests.worker.faults import assert_no_fault_in, causes, job_of
from tests.worker.outcomes import letter_of, replay

STORED_KEYS = json.loads(Path(keyed_job.__file__).with_name("stored_keys.json").read_text())


@pytest.fixture(scope="module", autouse=True)
def worker(open_shared_stack):
    """One child runs every job, so whatever a job leaves behind reaches the next."""
    worker = open_shared_stack(tasks).start_worker(concurrency=1)
    yield worker
    assert_no_fault_in(worker)


@pytest.fixture
def name():
    return uuid.uuid4().hex


def succeeded(*results):
    return [job_of(result, "succeeded", timeout=20) for result in results]


@pytest.mark.parametrize(("attribute", "different"), [("idempotency_key", 4), ("attempt", 1)])
def test_a_thread_gets_its_own_jobs_value_or_an_error(name, attribute, different):
    succeeded(*[tasks.reads_in_a_thread.delay(name, attribute, True) for _ in range(4)])
    assert [run.in_thread for run in read(name)] == [run.own for run in read(name)]
    assert len({run.in_thread for run in read(name)} - {1}) == different
    letter = letter_of(tasks.reads_in_a_thread.delay(name, attribute, False))
    assert f"self.{attribute} is not known in a thread" in letter.error_message


@pytest.mark.parametrize("how", ["unknown_error", "timeout"])
def test_a_step_that_fails_in_a_task_group_keeps_its_reason_and_a_replay_calls_it_again(name, how):
    letter = letter_of(result := tasks.ships_in_a_task_group.delay(name, how))
    assert (letter.reason, letter.step) == (how, "ship")
    replay(letter)
    succeeded(result)
    assert [len(read(f"{name} {what}")) for what in ("reserve", "ship", "mail")] == [1, 2, 1]


def test_ignore_is_found_in_a_task_group():
    [job] = succeeded(tasks.ignores_in_a_task_group.delay())
    assert causes(job) == []


def test_a_step_in_a_thread_is_not_repeated_when_its_neighbour_fails(name):
    succeeded(tasks.mails_beside_a_failing_charge.delay(name))
    assert (len(read(f"{name} mail")), len(read(f"{name} charge"))) == (1, 3)


@pytest.mark.parametrize("task", tasks.ON_BASES.values(), ids=tasks.ON_BASES)
def test_the_job_is_written_in_the_transaction_whatever_the_other_base_does(name, task):
    with transaction.atomic():
        results = [task.delay_on_commit(name), task.at(timezone.now() + timedelta(seconds=0.1), name)]
        results.append(task.now(name))
        assert Job.objects.filter(task_name=task.name).count() == 3
    succeeded(*results)
    assert len(read(name)) == 3


def test_a_projects_guard_sees_the_ledgers_sql_neither_in_the_sender_nor_in_the_job(name):
    with connection.execute_wrapper(tasks.forbid_the_ledger):
        result = tasks.guarded.delay_on_commit(name)
    succeeded(result)
    eventually(lambda: len(read(name)) == 2)


def test_before_task_publish_fires_at_the_call_so_that_its_headers_are_stored(name):
    heard = []

    def label(headers, **_):
        headers["tenant"] = "acme"
        heard.append(headers["id"])

    signals.before_task_publish.connect(label)
    with transaction.atomic():
        undone = tasks.notes.delay_on_commit(name)
        transaction.set_rollback(True)
    kept = tasks.notes.delay_on_commit(name)
    signals.before_task_publish.disconnect(label)
    succeeded(kept)
    assert (heard, Job.objects.filter(task_id=undone.id).exists()) == ([undone.id, kept.id], False)
    assert [run.tenant for run in read(name)] == ["acme"]


@pytest.mark.parametrize("python", STORED_KEYS)
def test_a_job_that_the_release_began_on_any_python_repeats_no_step_under_other_masking_rules(name, python):
    job = job_of(result := tasks.keyed.delay(name), "waiting")
    saved = Step.objects.filter(job=job).order_by("position")
    for row, (key, site) in zip(list(saved), STORED_KEYS[python], strict=True):
        saved.filter(pk=row.pk).update(key=key, slot=digest(key), site=site)
    jobs.run_now(Job.objects.filter(pk=job.pk))
    succeeded(result)
    assert read(name)[-1].calls == ["last"]


@pytest.mark.parametrize("kind", ["Invoice", "decimal"])
def test_a_steps_value_that_looks_like_an_envelope_comes_back_as_it_was(name, kind):
    succeeded(tasks.returns_a_lookalike.delay(name, kind))
    assert [run.value for run in read(name)] == [repr({"__type__": kind, "__value__": 7})] * 2


def test_one_jobs_max_retries_does_not_reach_the_next():
    for how in ("by hand", "blip"):
        letter_of(tasks.retried.delay(how, how))
    assert (len(read("by hand")), len(read("blip"))) == (2, 6)


@pytest.mark.parametrize("how", ["permanent", "reject"])
def test_autoretry_for_any_exception_leaves_a_final_error_final(name, how):
    assert (letter_of(tasks.retried.delay(name, how)).reason, len(read(name))) == ("permanent", 1)


def test_scattered_failures_leave_a_breaker_closed_though_the_successes_are_pruned():
    successes = Job.objects.filter(policy=tasks.FORGETFUL.name, state="succeeded")

    def succeed_and_be_pruned():
        for _ in range(20):
            tasks.calls_out.delay(False)
        eventually(lambda: successes.count() == 20)
        successes.update(due_at=times.now(-60))  # As if `keep_succeeded` had passed.
        eventually(lambda: not successes.exists())

    for _ in range(5):
        succeed_and_be_pruned()
        letter_of(tasks.calls_out.delay(True))
    assert Circuit.objects.get().state == "closed"


def test_an_error_that_now_raises_is_not_shown_as_expected():
    with pytest.raises(IndexError):
        tasks.has_a_bug.now()
    assert Job.objects.get(task_name=tasks.has_a_bug.name).get_state_display() == "Failed, no dead letter"


def test_a_job_that_was_stored_before_a_deploy_takes_its_tasks_new_policy(name):
    with mock.patch.object(type(tasks.notes._get_current_object()), "policy", Policy("before the deploy")):
        result = tasks.notes.apply_async_on_commit([name], countdown=3600)
    stored = Job.objects.filter(task_id=result.id)
    assert stored.get().policy == "before the deploy"
    jobs.run_now(stored)
    assert succeeded(result)[0].policy == tasks.PROMPT.name


def test_a_retry_with_new_arguments_gets_their_key_and_partition():
    job = job_of(tasks.moves_shop.delay("old"), "waiting")
    assert (job.key, job.partition) == ("key-new", "new")
