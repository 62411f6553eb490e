"""`unique=`, on the virtual clock and on each database."""

from datetime import timedelta

import pytest
from celery import Celery, chain, chord, current_app, group, shared_task
from django.db import transaction
from django.urls import reverse

from celery_resilient import Debounce, PermanentError, Policy, ResilientTask, TrackedTask, Unique, step
from celery_resilient.celery.simulated import Killed
from celery_resilient.core import clock
from celery_resilient.core.decision import Cause
from celery_resilient.core.records import Interruption
from celery_resilient.execution.claimed import ClaimedContext
from django_celery_resilient.models import DeadLetter, Job, UniqueKey
from django_celery_resilient.operations import gates, jobs, letters

pytestmark = pytest.mark.django_db

BRIEF = Policy("unique-brief", keep_succeeded=60)
runs, failing = [], set()


@pytest.fixture(autouse=True)
def _nothing_run():
    runs.clear()
    failing.clear()


def _work(name, seconds=0):
    step.run("begin", lambda: runs.append(f"{name} begins"))
    if seconds:
        step.delay("work", seconds)
    if name in failing:
        raise PermanentError(name)
    runs.append(f"{name} ends")
    return name


@shared_task(base=ResilientTask, unique=True)
def once(name, seconds=0, **options):
    return _work(name, seconds)


@shared_task(base=ResilientTask, policy=BRIEF, unique=Unique(by="event", remember=timedelta(days=1)))
def remembered(event, name=""):
    return _work(event)


@shared_task(base=ResilientTask, unique=Unique(by="key", until="started"))
def again(key, name):
    return _work(name, 10)


@shared_task(base=ResilientTask, unique=Debounce(10, by="product", max_wait=25))
def reindex(product, version, seconds=0):
    runs.append((version, clock.now()))
    if seconds:
        reindex.delay(product, version + 1)
    return version


@shared_task(base=TrackedTask, unique=Unique(by=lambda payload: payload["id"]))
def tracked(payload):
    runs.append(payload)


@shared_task
def plain(value):
    return value


@shared_task(base=ResilientTask)
def parent():
    return step.map("twice", [once.s("a"), once.s("a")])


def begun():
    return [run.split()[0] for run in runs if run.endswith("begins")]


def test_equal_calls_make_one_job_however_their_arguments_are_passed(resilient):
    first = once.delay("a", x={"p": 1, "q": (2,)})
    assert once.delay(seconds=0, name="a", x={"q": [2], "p": 1}).id == first.id
    assert once.delay("a", x={"p": 1, "q": [3]}).id != first.id
    assert once.now("a", x={"p": 1, "q": [2]}).id == first.id
    assert runs == []
    resilient.drain()
    assert (begun(), first.get(), Job.objects.count()) == (["a", "a"], "a", 2)
    assert resilient.job(first).row.duplicates.absorbed == 2


def test_the_key_is_kept_through_a_sleep_and_a_crash_and_is_free_at_the_end(resilient):
    resilient.crash_after("begin")
    first = once.delay("a", 10)
    resilient.advance(5)
    assert once.delay("a", 10).id == first.id
    resilient.drain()
    assert once.delay("a", 10).id != first.id


def test_a_success_is_remembered_for_longer_than_its_policy_keeps_jobs(resilient):
    first = remembered.delay("e")
    resilient.advance(timedelta(hours=23))
    jobs.prune()
    assert remembered.delay("e", "other").id == first.id
    resilient.advance(timedelta(hours=2))
    assert remembered.delay("e").id != first.id
    resilient.advance(timedelta(days=2))
    jobs.prune()
    assert begun() == ["e", "e"]
    assert not UniqueKey.objects.exists()


def test_until_started_lets_one_more_wait_and_start_afterwards(resilient):
    first = again.delay("k", "a")
    assert again.delay("k", "dropped").id == first.id
    resilient.advance(1)
    second = again.delay("k", "b")
    resilient.advance(1)
    assert resilient.job(second).row.waiting_for == "unique"
    assert again.delay("k", "dropped").id == second.id
    resilient.drain()
    assert runs == ["a begins", "a ends", "b begins", "b ends"]


@pytest.mark.parametrize("end", ["cancel", "revoke", "death"])
def test_the_one_that_waits_starts_however_its_twin_ends(resilient, end):
    first = again.delay("k", "a")
    resilient.advance(1)
    again.delay("k", "b")
    resilient.advance(1)
    if end == "cancel":
        jobs.cancel(Job.objects.filter(task_id=first.id))
    elif end == "revoke":
        first.revoke()
    else:
        failing.add("a")
        resilient.allow_letters()
    resilient.drain()
    assert runs == ["a begins", "b begins", "b ends"]


def test_a_job_that_a_pause_stopped_has_not_started(resilient, monkeypatch):
    monkeypatch.setattr(again, "policy", Policy("unique-deadline", deadline=1000))  # A worker must hold it.
    gates.pause(task_name=again.name)
    first = again.delay("k", "a")
    resilient.advance(1)
    assert resilient.job(first).state == "held"
    assert again.delay("k", "b").id == first.id


def test_debouncing_moves_the_time_up_to_max_wait_and_takes_the_last_arguments(resilient):
    start, results = clock.now(), []
    for version in range(5):
        results.append(reindex.delay("p", version))
        resilient.advance(7)
    resilient.drain()
    assert runs == [(3, pytest.approx(start + 25, abs=0.01)), (4, pytest.approx(start + 38, abs=0.01))]
    assert [result.get() for result in results] == [3, 3, 3, 3, 4]


def test_a_call_during_a_debounced_run_gets_a_run_of_its_own(resilient):
    reindex.delay("p", 1, seconds=1)
    resilient.drain()
    assert [version for version, _ in runs] == [1, 2]


def test_calls_in_a_transaction_keep_their_ids_and_all_but_one_end_as_revoked(resilient):
    with transaction.atomic():
        results = [once.delay("a") for _ in range(3)]
        for version in range(3):
            reindex.delay("p", version)
    resilient.advance(1)
    assert [result.state for result in results] == ["SUCCESS", "REVOKED", "REVOKED"]
    assert resilient.job(results[2]).row.duplicates.absorbed_by == resilient.job(results[0]).row.pk
    runs.clear()
    resilient.drain()
    assert [version for version, _ in runs] == [2]


def test_a_call_that_is_rolled_back_neither_runs_nor_changes_the_job_that_stands(resilient):
    reindex.delay("p", 1)
    with transaction.atomic():
        reindex.delay("p", 2)
        once.delay("a")
        transaction.set_rollback(True)
    resilient.drain()
    assert [version for version, _ in runs] == [1]


def test_a_call_is_merged_when_its_transaction_commits(resilient, django_capture_on_commit_callbacks):
    once.delay("a")
    with django_capture_on_commit_callbacks(execute=True), transaction.atomic():
        second = once.delay("a")
    assert resilient.job(second).state == "cancelled"


def test_a_call_that_is_merged_late_does_not_bring_back_older_arguments(resilient):
    with transaction.atomic():
        early = reindex.delay("p", 1)
    row = Job.objects.filter(task_id=early.id)
    key = row.get().unmerged
    row.update(unmerged=None)  # As if its transaction were still open.
    reindex.delay("p", 2)
    row.update(unmerged=key)
    resilient.drain()
    assert [version for version, _ in runs] == [2]


def test_other_producers_and_beat_keep_their_ids_and_do_not_pile_up(resilient):
    first = once.delay("a", 10)
    resilient.advance(1)
    with current_app.producer_or_acquire() as producer:
        later = [current_app.send_task(once.name, ["a", 10]), once.apply_async(["a", 10], producer=producer)]
    resilient.drain()
    assert [result.state for result in (first, *later)] == ["SUCCESS", "REVOKED", "REVOKED"]
    assert begun() == ["a"]


@pytest.mark.parametrize(
    "canvas",
    [
        lambda: chain(once.s("a"), plain.s()),
        lambda: chain(plain.s("a"), once.s()),
        lambda: chain(remembered.s("a"), once.s()),
        lambda: plain.s("a").set(link=once.s()),
        lambda: group(once.s("a"), plain.s(1)),
        lambda: chord([plain.s(1), plain.s(2)], once.si("a")),
    ],
)
def test_a_part_of_a_canvas_is_never_dropped(resilient, canvas):
    once.apply_async(["a"], countdown=100)
    canvas().delay()
    resilient.drain()
    assert list(Job.objects.filter(task_name=once.name).values_list("state", flat=True)) == ["succeeded"] * 2


def test_a_child_is_never_dropped(resilient):
    once.apply_async(["a"], countdown=100)
    result = parent.delay()
    resilient.advance(10)
    assert result.get() == ["a", "a"]


def test_the_pages_say_what_a_job_absorbed_and_what_it_waits_for(resilient, admin_client):
    def address(result):
        return reverse("admin:django_celery_resilient_job_change", args=[resilient.job(result).row.pk])

    first = again.delay("k", "a")
    resilient.advance(1)
    second = again.delay("k", "b")
    again.delay("k", "c")
    with transaction.atomic():
        dropped = again.delay("k", "d")
    resilient.advance(1)
    page = admin_client.get(address(second)).text
    assert "<dt>Duplicates absorbed</dt><dd>2</dd>" in page
    assert f'href="{address(first)}"' in page
    assert f'href="{address(second)}"' in admin_client.get(address(dropped)).text
    overview = admin_client.get(reverse("admin:django_celery_resilient_overview_changelist"))
    assert "Duplicates dropped <b>2</b>" in overview.text


def test_a_dead_letter_frees_the_key_and_its_replay_waits_for_the_twin(resilient):
    failing.add("a")
    first = once.delay("a", 10)
    resilient.drain()
    resilient.letter()
    failing.clear()
    twin = once.delay("a", 10)
    assert twin.id != first.id
    resilient.advance(1)
    DeadLetter.objects.replay()
    resilient.advance(1)
    assert resilient.job(first).state == "held"
    resilient.drain()
    assert (resilient.job(first).state, resilient.job(twin).state) == ("succeeded", "succeeded")


def test_an_edited_letter_has_the_key_of_its_new_arguments(resilient):
    failing.add("a")
    first = once.delay("a")
    resilient.drain()
    letters.edit_arguments(resilient.letter(), ["b", 10], {})
    resilient.advance(1)
    assert once.delay("b", 10).id == first.id
    assert once.delay("a").id != first.id


@pytest.mark.parametrize("stage", ["update_labels", "pass_uniqueness"])
def test_a_duplicate_whose_process_dies_before_its_key_is_stored_is_still_dropped(
    resilient, monkeypatch, stage
):
    remembered.delay("paid")
    resilient.drain()
    deaths, usual = [Killed(Interruption(Cause.CRASH, "its process died"))], getattr(ClaimedContext, stage)

    def die_once(context):
        if deaths:
            raise deaths.pop()
        usual(context)

    monkeypatch.setattr(ClaimedContext, stage, die_once)
    with transaction.atomic():
        duplicate = remembered.delay("paid")
    # This is how a worker that lacks the task stores it.
    Job.objects.filter(task_id=duplicate.id).update(arguments="", uniqueness=None, unmerged=None)
    resilient.drain()
    assert (deaths, begun(), resilient.job(duplicate).state) == ([], ["paid"], "cancelled")


def test_a_job_that_has_expired_absorbs_nothing(resilient):
    gates.pause(task_name=once.name)
    first = once.apply_async(["a"], expires=5)
    resilient.advance(6)
    assert once.delay("a").id != first.id


def test_a_deploy_that_removes_the_option_leaves_no_job_waiting(resilient, monkeypatch):
    for name in "ab":
        again.delay("k", name)
        resilient.advance(1)
    monkeypatch.setattr(again, "unique", None)
    again.delay("k", "c")
    resilient.drain()
    assert begun() == ["a", "c", "b"]


def test_a_key_function_that_raises_fails_the_call_or_makes_a_letter(resilient, monkeypatch):
    with pytest.raises(KeyError):
        tracked.delay({})
    assert not Job.objects.exists()
    current_app.send_task(tracked.name, [{"name": "x"}])
    resilient.drain()
    letter = resilient.letter()
    assert (runs, "KeyError" in letter.error_message, "'name'" in letter.arguments) == ([], True, True)
    monkeypatch.setattr(tracked, "unique", True)
    DeadLetter.objects.replay()
    resilient.drain()
    assert runs == [{"name": "x"}]


@pytest.mark.parametrize(
    ("option", "text"),
    [
        (lambda: Unique(by="produc"), "Did you mean 'product'"),
        (lambda: "product", r"Did you mean Unique\(by='product'\)"),
        (lambda: Unique, "must be True, Unique"),
        (lambda: Unique(until="done"), "'finished' or 'started'"),
        (lambda: Unique(until=" Started", remember=5), "remember cannot go with"),
        (lambda: Unique(remember=-1), "remember must be between"),
        (lambda: Debounce("product"), "wait must be seconds"),
        (lambda: Debounce(10, max_wait=5), "must be at least wait"),
    ],
)
def test_a_bad_option_is_refused_where_it_is_written(option, text):
    def function(product):
        pass

    app = Celery(set_as_current=False)
    with pytest.raises((TypeError, ValueError), match=text):
        app.task(function, base=ResilientTask, unique=option(), lazy=False, shared=False)
