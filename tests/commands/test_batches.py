from datetime import timedelta
from itertools import pairwise

import pytest

from django_celery_resilient import maintenance, times
from django_celery_resilient.models import Action, DeadLetter, Job, ReplayBatch
from django_celery_resilient.operations import batches
from tests.commands import shop
from tests.commands.shop import fresh

pytestmark = pytest.mark.usefixtures("ledger", "now")


@pytest.fixture
def work(now, monkeypatch):
    """Play a worker for some rounds. Replayed jobs end as `outcome` says, or stay unsent.

    A letter with the key "broken" always dies again.
    """
    monkeypatch.setattr(batches, "BATCH", 4)

    def rounds(count=20, outcome="resolved"):
        for _ in range(count):
            if (due := maintenance.agenda().duties.get("batches")) is None:
                return
            now.time = max(now.time + 0.01, due)
            maintenance.perform("batches")
            if outcome:
                replays = Job.objects.filter(waiting_for="replay")
                rounds.due += [times.epoch(job.due_at) for job in replays]
                replays.update(state="dead", waiting_for=None, due_at=None)
                replaying = DeadLetter.objects.filter(status="replaying")
                replaying.filter(key="broken").update(status="open", died_at=times.now())
                replaying.update(status=outcome, died_at=times.now())

    rounds.due = []
    return rounds


def replayed():
    return Job.objects.filter(replays=1).count()


def test_a_batch_replays_what_was_counted_and_nothing_that_died_later(work, now):
    shop.letters(15)
    shop.letter(task_name="other")
    shop.letter(replayable=False)
    counted_at = times.now()
    now.time += 1
    shop.letter()

    batch = batches.start({"task": "shop.send", "since": "1h"}, as_of=counted_at, actor="ann")
    assert (batch.total, batch.percent, replayed()) == (15, 0, 0)
    work()

    batch = fresh(batch)
    assert (batch.status, batch.done, batch.percent, replayed()) == ("done", 15, 100, 15)
    assert Action.objects.filter(verb="replay", actor="ann").count() == 15


def test_a_batch_stops_itself_when_its_first_few_fail_again(work):
    shop.letters(12)
    batch = batches.start({})
    work(outcome="open")
    assert (fresh(batch).status, fresh(batch).why, replayed()) == (
        "halted",
        "5 of the first 5 failed again",
        5,
    )


def test_the_first_few_cover_every_kind_and_are_waited_for(work):
    for kind in "abcdef":
        shop.letters(3, kind=kind)
    batch = batches.start({})
    work(5, outcome=None)
    assert sorted(DeadLetter.objects.filter(status="replaying").values_list("kind", flat=True)) == list(
        "abcdef"
    )
    assert fresh(batch).status == "trying"


def test_one_hopeless_letter_does_not_hold_back_the_rest(work):
    shop.letters(9)
    batch = batches.start({})
    work(1)
    DeadLetter.objects.filter(pk=fresh(batch).canaries[0]).update(status="open")
    work()
    assert (fresh(batch).status, replayed()) == ("done", 9)


def test_each_cause_is_judged_by_itself(work):
    shop.letters(200, key="broken")
    for kind, count in (("a", 1), ("b", 1), ("c", 12)):
        shop.letters(count, kind=kind)
    batch = batches.start({})
    work(100)
    assert (fresh(batch).status, fresh(batch).why) == ("halted", "1 of 4 causes failed again")
    assert Job.objects.filter(letter__key="broken", replays=1).count() == 5
    assert DeadLetter.objects.filter(status="resolved").count() == 14


def test_a_cause_whose_first_letter_is_hopeless_still_gets_its_trial(work, now):
    shop.letter(kind="a", key="broken", died_at=times.now(-9))
    for kind in "abcde":
        shop.letters(8, kind=kind)
    batch = batches.start({})
    work(100)
    assert (fresh(batch).status, replayed()) == ("done", 41)


@pytest.mark.parametrize("page", [4, 500])
def test_a_cause_is_still_judged_after_it_has_passed_its_trial(work, monkeypatch, page):
    monkeypatch.setattr(batches, "BATCH", page)
    shop.letters(8, died_at=times.now(-9))
    shop.letters(100, key="broken")
    batch = batches.start({})
    work(100)
    assert fresh(batch).status == "halted"
    assert replayed() <= 20


def test_a_minority_of_failures_does_not_stop_a_batch(work, monkeypatch):
    monkeypatch.setattr(batches, "BATCH", 500)
    for _ in range(20):
        shop.letters(4), shop.letter(key="broken")
    batch = batches.start({})
    work(100)
    assert (fresh(batch).status, replayed()) == ("done", 100)


def test_a_stopped_batch_goes_on_at_its_rate(work, resilient):
    shop.letters(11)
    batch = batches.start({}, per_second=2)
    work(3)
    batches.stop(batch)
    assert [resilient("continue", batch.pk, "--json")["count"] for _ in range(2)] == [1, 0]
    work()
    due = sorted(work.due)
    assert (fresh(batch).status, replayed()) == ("done", 11)
    assert all(later - earlier > 0.499 for earlier, later in pairwise(due))


def test_a_batch_that_stopped_itself_gives_its_cause_a_new_trial(work, resilient):
    shop.letters(20)
    batch = batches.start({})
    for outcome, status, count in (("open", "halted", 5), ("open", "halted", 10), ("resolved", "done", 20)):
        work(outcome=outcome)
        assert (fresh(batch).status, replayed()) == (status, count)
        batches.resume(batch)
    [listed] = resilient("list", "batches", "--json")
    assert (listed["resolved"], listed["died_again"], listed["under_way"]) == (10, 10, 0)


def test_a_batch_that_the_first_release_began_is_finished(work):
    made = shop.letters(9)
    batch = batches.start({})
    ReplayBatch.objects.update(status="running", canaries=[made[0].pk], cursor=str(made[3].pk), done=4)
    work()
    assert (fresh(batch).status, fresh(batch).done, replayed()) == ("done", 9, 5)


def test_a_canary_that_sleeps_for_days_has_passed(work):
    shop.letters(6)
    batch = batches.start({})
    work(1, outcome=None)
    Job.objects.filter(replays=1).update(waiting_for="sleep")
    work()
    assert fresh(batch).status == "done"


def test_a_batch_does_not_run_ahead_of_the_workers_and_can_be_stopped(work):
    shop.letters(20)
    batch = batches.start({})
    work(2)
    work(outcome=None)
    assert replayed() == 9
    assert [batches.stop(batch, actor="bob") for _ in range(2)] == [1, 0]
    work()
    assert (batch.status, batch.why, batch.done, replayed()) == ("stopped", "stopped by bob", 9, 9)


def test_a_batch_keeps_to_its_rate(work):
    shop.letters(11)
    batches.start({}, per_second=2)
    work()
    due = sorted(work.due)
    assert replayed() == 11
    assert all(later - earlier > 0.499 for earlier, later in pairwise(due))


def test_stopping_and_continuing_gains_a_paced_batch_no_turn(work, now):
    shop.jobs(6)
    batch, began = batches.start({}, action="cancel", per_second=2), now.time
    work(1)
    batches.stop(batch)
    batches.resume(batch)
    work(1)
    assert fresh(batch).done == 2
    work()
    assert (fresh(batch).done, round(now.time - began, 1)) == (6, 2)


def test_letters_that_somebody_else_dealt_with_are_skipped(work):
    made = shop.letters(8)
    batch = batches.start({})
    DeadLetter.objects.filter(pk__gt=made[5].pk).discard()
    work()
    assert (fresh(batch).done, fresh(batch).skipped, fresh(batch).percent) == (6, 2, 100)


@pytest.mark.parametrize(
    ("action", "options", "result"),
    [
        ("run_now", {}, lambda: Job.objects.filter(due_at__lte=times.now())),
        (
            "postpone",
            {"seconds": timedelta(days=1)},
            lambda: Job.objects.filter(due_at__gt=times.now(80_000)),
        ),
        ("cancel", {"note": "why"}, lambda: Job.objects.filter(state="cancelled")),
        ("discard", {"note": "why"}, lambda: Job.objects.filter(state="discarded")),
    ],
)
def test_batches_do_the_other_actions_too(work, action, options, result):
    shop.jobs(9)
    shop.letters(9)
    batch = batches.start({"policy": "shop-erp"}, action=action, **options)
    work()
    assert (fresh(batch).status, fresh(batch).done, result().count()) == ("done", 9, 9)


@pytest.mark.parametrize(
    "bad", [{"filters": {"tsak": "x"}}, {"per_second": 0}, {"action": "postpone", "seconds": -1}]
)
def test_bad_input_starts_no_batch(bad):
    with pytest.raises(ValueError, match=r"tsak|per_second|seconds"):
        batches.start(**{"filters": {}} | bad)
    assert not ReplayBatch.objects.exists()


def test_a_batch_that_cannot_go_on_says_why_and_does_not_spin(work):
    shop.letter()
    batch = batches.start({})
    ReplayBatch.objects.update(filters={"gone": "x"})
    work(1)
    assert (fresh(batch).status, fresh(batch).due_at) == ("halted", None)
    assert "no filter" in fresh(batch).why
