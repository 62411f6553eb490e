"""`ordered_by`, on the virtual clock."""

import random
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
from celery import Celery

from celery_resilient import PermanentError, ResilientTask, TrackedTask
from celery_resilient.core import clock
from django_celery_resilient.ledger import groups
from django_celery_resilient.models import Circuit, DeadLetter, Job, Pause
from django_celery_resilient.operations import gates, jobs, letters
from tests.flow.tasks import HOOKS, deliver, errors, limit, names, nap

pytestmark = pytest.mark.django_db


@contextmanager
def deployed_without_options(task):
    with mock.patch.multiple(type(task._get_current_object()), ordered_by=None, tenant_of=None):
        yield


def send(endpoint, sent, task=deliver):
    return [task.delay(endpoint, name) for name in sent]


def test_a_line_runs_one_job_at_a_time_beside_other_lines(resilient):
    first = [send(endpoint, "abc")[0].id for endpoint in "xy"]
    with resilient.keep_running():
        resilient.drain()
        assert {job.task_id for job in resilient.running()} == set(first)


def test_a_job_keeps_its_turn_through_retries_and_sleeps_across_tasks(resilient):
    errors["a"] = [ConnectionError(), ConnectionError()]
    deliver.delay("x", "a")
    nap.delay("X", "b")
    deliver.delay("x", "c", shop="another")
    deliver.delay("y", "other")
    resilient.drain()
    assert [name for name in names() if name != "other"] == ["a", "a", "a", "b sleeps", "b", "c"]
    assert names().index("other") < 2


def test_order_does_not_depend_on_the_senders_clocks(resilient):
    for name, skew in zip("abc", (30, 0, -30), strict=True):
        with clock.replaced(partial(float, clock.now() + skew)):
            deliver.delay("x", name)
    resilient.drain()
    assert names() == list("abc")


def test_a_job_that_is_committed_late_does_not_take_a_started_jobs_turn(resilient):
    errors["started"] = [ConnectionError()]
    deliver.delay("x", "started")
    resilient.advance(1)
    Job.objects.filter(task_id=deliver.delay("x", "late").id).update(position=1)
    resilient.drain()
    assert names() == ["started", "started", "late"]


@pytest.mark.parametrize(("action", "then"), [(letters.replay, "aabc"), (letters.discard, "abc")])
def test_a_dead_letter_blocks_its_line_until_a_person_acts(resilient, action, then):
    errors["a"] = [PermanentError()]
    send("x", "abc")
    resilient.drain()
    assert resilient.letter()
    assert names() == ["a"]
    action(DeadLetter.objects.all())
    resilient.drain()
    assert names() == list(then)


def test_a_line_may_go_on_past_a_dead_letter_whose_replay_then_waits_for_the_turn(resilient):
    limit(after_dead_letter="continue")
    errors.update(a=[PermanentError()], b=[PermanentError()], c=[ConnectionError()])
    send("x", "abcd")
    resilient.advance(1)
    assert len(resilient.letters()) == 2
    letters.replay(DeadLetter.objects.all())
    resilient.drain()
    assert names() == list("abccabd")


def test_cancelling_a_waiting_job_passes_its_turn_on(resilient):
    errors["a"] = [ConnectionError()]
    first, _ = send("x", "ab")
    resilient.advance(1)
    jobs.cancel(Job.objects.filter(task_id=first.id))
    resilient.drain()
    assert names() == list("ab")


def test_a_breakers_probe_is_the_first_of_its_line(resilient):
    limit(breaker_failures=1)
    errors["a"] = [ConnectionError()] * 4
    send("x", "abc")
    resilient.drain()
    assert names() == list("aaaaabc")
    assert Circuit.objects.get().state == "closed"


def test_jobs_from_before_a_deploy_added_the_option_come_first(resilient):
    with deployed_without_options(deliver):
        pause = Pause.objects.create(policy=HOOKS.name)
        for name in "abcd":
            deliver.delay("x", name)
            if name < "c":
                resilient.drain()
            resilient._fleet.skip(1)
    errors["a"] = [ConnectionError()]
    send("x", "ef")
    resilient.drain()
    gates.resume(Pause.objects.filter(pk=pause.pk))
    resilient.drain()
    assert names() == list("aabcdef")


def test_jobs_that_were_stored_without_their_task_get_their_tenant(resilient):
    limit(tenant_concurrency=1)
    with deployed_without_options(deliver):
        send("x", "a")
        send("y", "b")
    Job.objects.update(policy="", arguments="")
    with resilient.keep_running():
        resilient.drain()
        assert [(job.policy, job.tenant) for job in resilient.running()] == [(HOOKS.name, "shop")]


def test_a_deploy_that_removes_the_option_frees_the_line(resilient):
    errors["a"] = [PermanentError()]
    send("x", "abc")
    resilient.drain()
    resilient.letter()
    with deployed_without_options(deliver):
        resilient.drain()
    assert sorted(names()) == list("abc")


def test_an_option_that_raises_fails_the_caller_and_makes_a_letter_of_a_message(resilient):
    with pytest.raises(AttributeError):
        nap.delay(7, "refused")
    nap.app.send_task(nap.name, (7, "foreign"))
    nap.app.send_task(nap.name, ("x", "fine"))
    resilient.drain()
    assert "AttributeError" in resilient.letter().error_message
    assert names() == ["fine sleeps", "fine"]


def test_none_is_no_line(resilient):
    send(None, "ab")
    with resilient.keep_running():
        resilient.drain()
        assert len(resilient.running()) == 2


def test_now_goes_to_the_end_of_the_line(resilient):
    deliver.delay("x", "a")
    assert not deliver.now("x", "b").ready()
    deliver.delay("x", "c")
    resilient.drain()
    assert names() == list("abc")


@pytest.mark.parametrize(("seed", "read_at_once"), [(0, 500), (1, 1)])
def test_many_lines_keep_their_order_whatever_fails(resilient, monkeypatch, seed, read_at_once):
    monkeypatch.setattr(groups, "_FEW", read_at_once)
    chance = random.Random(seed)
    limit(breaker=False, tenant_rate="20/m")
    sent = [(chance.randrange(25), number) for number in range(70)]
    for line, number in sent:
        errors[f"{line}:{number}"] = [ConnectionError()] * chance.choice((0, 0, 0, 1, 2))
        deliver.delay(line, f"{line}:{number}", shop=line % 2)
    resilient.drain()
    ran = [tuple(map(int, name.split(":"))) for name in names()]
    assert set(ran) == set(sent)
    assert sorted(ran, key=lambda each: each[0]) == sorted(ran)


@pytest.mark.parametrize("base", [ResilientTask, TrackedTask])
def test_order_needs_a_named_policy(base):
    def unnamed(line):
        pass

    with pytest.raises(ValueError, match=r"needs a named policy.*policy='unnamed'"):
        Celery(set_as_current=False).task(unnamed, base=base, ordered_by="line", lazy=False, shared=False)
