import threading

import pytest
from django.db import connections

from celery_resilient.core.records import Finished
from celery_resilient.core.states import State
from celery_resilient.signals import job_replayed
from django_celery_resilient import conf, times
from django_celery_resilient.ledger import transitions
from django_celery_resilient.models import Action, DeadLetter, Job, Step
from django_celery_resilient.operations import bulk, letters
from tests.commands import shop
from tests.commands.shop import fresh
from tests.support.rows import state_columns

pytestmark = pytest.mark.django_db


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(bulk, "BATCH", 4)


def test_a_replay_gives_the_same_job_fresh_attempts_and_is_audited(now):
    letter = shop.letter(job={"crashes": 2, "retries": 1, "expires_at": times.now(-5), "revoked": True})
    key = letter.job.idempotency_key

    assert DeadLetter.objects.all().replay(actor="ann") == 1

    job = fresh(letter).job
    assert (job.state, job.waiting_for, job.due_at, job.idempotency_key) == (
        "waiting",
        "replay",
        times.now(),
        key,
    )
    assert (job.failures, job.crashes, job.retries, job.expires_at, job.revoked) == (0, 0, 0, None, False)
    assert (job.replays, fresh(letter).status) == (1, "replaying")
    assert list(job.actions.values_list("verb", "actor")) == [("replay", "ann")]
    assert DeadLetter.objects.all().replay() == 0


def test_a_replay_is_announced_once_it_is_committed(django_capture_on_commit_callbacks):
    letter, heard = shop.letter(), []

    def hear(event, **_):
        heard.append(event)

    job_replayed.connect(hear)
    with django_capture_on_commit_callbacks(execute=True):
        letters.replay(DeadLetter.objects.all(), actor="ann")
        assert not heard
    job_replayed.disconnect(hear)
    assert [(event.job_id, event.key, event.why) for event in heard] == [
        (letter.job_id.hex, "order-7", "by ann")
    ]


@pytest.mark.parametrize(
    "fields", [{"replayable": False}, {"reason": "chord_broken"}, {"status": "resolved"}]
)
def test_some_letters_are_never_replayed_even_from_a_slice(fields):
    letter = shop.letter(**fields)
    assert DeadLetter.objects.all().replay() == DeadLetter.objects.all()[:1].replay() == 0
    assert fresh(letter).job.state == "dead"


def test_a_slice_of_an_ordered_queryset_replays_just_those_letters(small_pages):
    made = shop.letters(12)
    assert DeadLetter.objects.filter(status="open").order_by("-pk")[1:10].replay() == 9
    assert list(DeadLetter.objects.filter(status="open").order_by("pk")) == [*made[:2], made[-1]]


def test_a_rate_spaces_the_jobs_evenly_across_pages(small_pages, now):
    shop.letters(10)
    DeadLetter.objects.all().replay(per_second=4)
    due = Job.objects.order_by("due_at").values_list("due_at", flat=True)
    assert [times.epoch(each) - now.time for each in due] == [place / 4 for place in range(10)]


@pytest.mark.parametrize("rate", [0, -1, float("nan"), float("inf"), "5"])
def test_an_impossible_rate_is_refused(rate):
    with pytest.raises(ValueError, match="per_second must be"):
        DeadLetter.objects.all().replay(per_second=rate)


@pytest.mark.parametrize("stored", [None, b"1 damaged", b"z" + b"x" * 20_000])
def test_one_bad_row_does_not_stop_the_rest(stored, caplog):
    made = shop.letters(7)
    Job.objects.filter(pk=made[3].job_id).update(message=stored)
    assert DeadLetter.objects.all().replay() == 6
    assert list(DeadLetter.objects.filter(status="open")) == [made[3]]
    assert f"Row {made[3].pk} cannot be changed" in caplog.text


def test_a_replay_fences_off_a_holder_that_is_still_notifying_celery_of_the_death(ledger):
    letter = shop.letter(job={"state": "finishing", "outcome": "dead", "token": "old", "result": b"{}"})
    DeadLetter.objects.all().replay()
    transitions.finish([Finished(letter.job_id.hex, "old", State.DEAD, 0)])
    job = fresh(letter).job
    assert (job.state, job.outcome, job.token) == ("waiting", None, None)


def test_a_letter_that_another_replay_has_just_run_is_not_run_again(small_pages, now):
    last = shop.letters(5)[-1]

    def meanwhile(_count):
        now.time += 1
        Job.objects.filter(pk=last.job_id).update(replays=1)
        DeadLetter.objects.filter(pk=last.pk).update(died_at=times.now())

    assert letters.replay(DeadLetter.objects.all(), progress=meanwhile) == 4


@pytest.mark.django_db(transaction=True)
def test_people_who_replay_at_once_run_each_job_once(small_pages):
    shop.letters(40)
    counts, together = [], threading.Barrier(3)

    def replay():
        together.wait()
        counts.append(DeadLetter.objects.all().replay())
        connections.close_all()

    threads = [threading.Thread(target=replay) for _ in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert sum(counts) == Job.objects.filter(replays=1).count() == Action.objects.count() == 40


def test_writes_go_to_the_write_database_whatever_the_router_reads_from(settings, monkeypatch):
    class ToAReplica:
        def db_for_read(self, model, **hints):
            return "replica"

    shop.letters(2)
    monkeypatch.setitem(connections.settings, "replica", {"ENGINE": "unusable"})
    settings.DATABASE_ROUTERS = [ToAReplica()]
    assert DeadLetter.objects.all()[:1].replay() == 1
    assert DeadLetter.objects.all().discard() == 1


def test_a_worker_with_nothing_to_readmit_makes_one_query(django_assert_num_queries):
    with django_assert_num_queries(1):
        assert letters.replay_unregistered(DeadLetter.objects.all()) == 0


def test_only_the_first_readmission_is_audited():
    shop.letter()
    for _ in range(3):
        assert letters.replay_unregistered(DeadLetter.objects.all()) == 1
        Job.objects.update(**state_columns("dead"))
        DeadLetter.objects.update(status="open")
    assert Action.objects.count() == 1


@pytest.mark.parametrize(
    ("saved", "how", "kept", "restarts"),
    [
        ({"a": "done", "b": "failed"}, {}, ["a"], 0),
        ({"a": "failed", "c": "done", "b": "failed"}, {}, ["a", "c"], 0),
        ({"a": "done", "b": "failed", "undo": "done"}, {}, [], 1),
        ({"a": "done", "b": "open"}, {}, ["a", "b"], 0),
        ({"a": "done", "b": "failed"}, {"start_over": True}, [], 1),
        ({"b": "failed"}, {"start_over": True}, [], 0),
        ({"a": "done", "c": "done", "b": "failed"}, {"from_step": "c"}, ["a"], 1),
        ({"a": "done", "b": "failed"}, {"from_step": "b"}, ["a"], 0),
    ],
)
def test_the_steps_that_a_replay_keeps(saved, how, kept, restarts):
    letter, bystander = shop.letter(step="b"), shop.job()
    shop.steps(letter.job, **saved)
    shop.steps(bystander, **saved)
    assert letters.replay(DeadLetter.objects.all(), **how) == 1
    assert [step.key for step in letter.job.steps.all()] == kept
    assert fresh(letter).job.restarts == restarts
    assert bystander.steps.count() == len(saved)


def test_a_chunk_starts_over_only_from_the_item_that_compensated():
    letter = shop.letter(step="item 2/charge")
    saved = {"item 1": "done", "item 2/hold": "done", "item 2/charge": "failed", "item 2/undo": "done"}
    shop.steps(letter.job, **saved)
    DeadLetter.objects.all().replay()
    assert [step.key for step in letter.job.steps.all()] == ["item 1"]


def test_a_step_under_way_gets_fresh_attempts_and_does_not_skip_its_sleep():
    shop.steps(shop.letter().job, nap="open")
    Step.objects.update(until=times.now(3600))
    DeadLetter.objects.all().replay()
    assert list(Step.objects.values_list("failures", "until")) == [(0, None)]


def test_a_job_that_never_reached_the_named_step_is_left_alone():
    shop.steps(shop.letter().job, a="done")
    assert letters.replay(DeadLetter.objects.all(), from_step="typo") == 0


def test_a_discard_erases_every_copy_of_the_payload(now):
    letter = shop.letter(original=b"before")
    shop.steps(letter.job, a="done")

    assert DeadLetter.objects.all().discard("refunded\0", actor="ann") == 1

    letter = fresh(letter)
    assert (letter.status, letter.closed_at, letter.original, letter.arguments) == (
        "discarded",
        times.now(),
        None,
        "",
    )
    assert (letter.job.state, letter.job.message, letter.job.arguments) == ("discarded", None, "")
    assert letter.job.due_at == times.now(conf.KEEP_CLOSED)
    assert Step.objects.get().value is None
    assert list(Action.objects.values_list("verb", "actor", "note")) == [("discard", "ann", "refunded\\x00")]
    assert DeadLetter.objects.all().replay() == 0


@pytest.mark.parametrize(
    ("statuses", "ended_by"),
    [
        ({"charge": "done", "ship": "failed", "refund": "done"}, "ship"),
        ({"charge": "done", "ship": "failed", "refund": "done"}, ""),
        ({"charge": "done", "ship": "failed", "refund": "failed"}, "refund"),
        ({"charge": "done", "ship": "failed"}, "ship"),
    ],
)
def test_the_caution_of_compensation_names_exactly_the_jobs_that_a_replay_starts_over(statuses, ended_by):
    letter = shop.letter(step=ended_by)
    shop.steps(letter.job, **statuses)
    warned = letters.cautions(DeadLetter.objects.all()).compensated
    letters.replay(DeadLetter.objects.all())
    assert (
        warned
        == (not letter.job.steps.filter(key="charge").exists())
        == (len(statuses) == 3 and ended_by == "ship")
    )


def test_cautions_count_only_what_a_replay_would_run():
    shop.letter(errbacks_ran=True, timed_out=True)
    shop.letter(created_at=times.now(-90_000), completed=True, timed_out=True)
    shop.letter(replayable=False, errbacks_ran=True)
    shop.letter(status="resolved", timed_out=True)
    expected = letters.Cautions(
        total=2, errbacks_ran=1, timed_out=2, over_a_day_old=1, completed=1, compensated=0, not_replayable=1
    )
    assert letters.cautions(DeadLetter.objects.all()) == expected
