"""Confirmations, and what follows them."""

import pickle

import pytest

from celery_resilient.core.message import Message
from django_celery_resilient import times
from django_celery_resilient.admin import bulk
from django_celery_resilient.models import Action, DeadLetter, Job, Pause, ReplayBatch
from tests.admin.support import confirm, make_attempt, make_job, make_letter, make_letters, submit, text, url
from tests.commands.shop import steps

pytestmark = pytest.mark.django_db


def statuses():
    return list(DeadLetter.objects.order_by("pk").values_list("status", flat=True))


def test_the_confirmation_counts_exactly_and_warns_of_each_danger(admin_client):
    make_letters(2, errbacks_ran=True)
    make_letters(3, timed_out=True)
    make_letters(4, created_at=times.now(-90_000))
    make_letters(5, replayable=False)
    make_letters(6, status="resolved")
    steps(make_letter(step="ship").job, charge="done", ship="failed", refund="done")
    shown = text(admin_client.get(url("deadletter_replay")))
    for sentence in (
        "Replay 10 dead letters",
        "1 job compensated for its failed step",
        "Errbacks have already run for 2 jobs",
        "The last attempt timed out for 3 jobs",
        "4 letters are over a day old",
        "5 letters are left out",
    ):
        assert sentence in shown


def test_replaying_all_matching_only_starts_a_batch_of_what_was_counted(admin_client):
    make_letters(3)
    make_letter(task_name="shop.other")
    page = admin_client.get(url("deadletter_replay", task="shop.send_order", since="2h"))
    make_letter(died_at=times.now())
    shown = text(submit(admin_client, page, per_second="2.5"))
    assert ReplayBatch.objects.values_list("total", "per_second", "actor").get() == (3, 2.5, "admin")
    assert set(statuses()) == {"open"}
    assert "0 of 3" in shown
    assert "No worker is alive" in shown


def test_ticked_letters_are_replayed_at_once_and_the_list_keeps_its_filters(admin_client):
    letters = [*make_letters(3), make_letter(replayable=False)]
    ticked = ["", letters[0].pk, letters[2].pk, letters[3].pk]
    page = confirm(admin_client, url("deadletter_replay", ids=ticked, list="policy=erp"))
    assert statuses() == ["replaying", "open", "replaying", "open"]
    assert "Replaying 2 dead letters." in text(page)
    assert page.redirect_chain == [(url("deadletter_changelist", policy="erp"), 302)]


@pytest.mark.parametrize("query", [{"ids": ""}, {"task": ""}, {"tsak": "x"}, {"since": "teatime"}], ids=str)
def test_no_ticks_or_a_bad_filter_never_means_everything(admin_client, query):
    make_letter()
    page = admin_client.post(
        url("deadletter_discard", **query), {"as_of": times.now().isoformat()}, follow=True
    )
    assert [message.level_tag for message in page.context["messages"]] == ["error"]
    assert statuses() == ["open"]


@pytest.mark.parametrize("rate", ["0", "-1", "nan", "fast"])
def test_a_bad_rate_is_refused_in_the_form(admin_client, rate):
    make_letter()
    assert (
        confirm(admin_client, url("deadletter_replay"), per_second=rate)
        .context["form"]
        .has_error("per_second")
    )
    assert not ReplayBatch.objects.exists()


def test_discarding_takes_a_note_and_erases_the_payload(admin_client):
    letter = make_letter()
    shown = text(confirm(admin_client, url("deadletter_discard", ids=letter.pk), note="Refunded by hand"))
    assert Job.objects.values_list("state", "message").get() == ("discarded", None)
    assert "Discarded · admin" in shown
    assert "“Refunded by hand”" in shown
    assert "(7,)" not in shown


def test_more_jobs_than_a_request_should_touch_are_left_to_a_batch(admin_client, monkeypatch):
    monkeypatch.setattr(bulk, "BATCH", 1)
    make_job(), make_job()
    confirm(admin_client, url("job_postpone", state="waiting"), seconds="1h 30m")
    assert ReplayBatch.objects.values_list("action", "total", "options").get() == (
        "postpone",
        2,
        {"seconds": 5400},
    )


def test_a_letter_that_is_not_replayable_offers_no_replay_and_refuses_one(admin_client):
    letter = make_letter(replayable=False)
    shown = text(admin_client.post(url("deadletter_replay_one", letter.pk), follow=True))
    assert "Nothing was replayed" in shown
    assert "must never be run again by hand. Discard" in shown
    assert statuses() == ["open"]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [("[1,", "{}", "This is not JSON"), ("{}", "{}", "must be a list"), ("[]", "[]", "must be an object")],
)
def test_arguments_of_the_wrong_shape_are_refused_with_the_reason(admin_client, args, kwargs, message):
    letter = make_letter()
    assert message in text(
        admin_client.post(url("deadletter_edit", letter.pk), {"args": args, "kwargs": kwargs})
    )
    assert statuses() == ["open"]


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("the payload was unpickled",)


def test_a_pickled_payload_is_never_loaded(admin_client):
    pickled = Message({}, {}, pickle.dumps(Tripwire()), "application/x-python-serialize", "binary", "celery")
    letter = make_letter(message=pickled.pack())
    assert "is not JSON" in text(admin_client.get(url("deadletter_payload", letter.pk)))
    assert "cannot be edited" in text(admin_client.get(url("deadletter_edit", letter.pk), follow=True))


def test_a_timeline_is_in_order_and_tells_a_timeout_from_an_error(admin_client):
    job = make_job(state="succeeded", updated_at=times.now(-1))
    make_attempt(job, until=times.now(), why="HTTP 503 is transient")
    make_attempt(job, number=2, cause="timeout", ended_at=times.now(-20), until=times.now())
    Action.objects.create(job=job, verb="run_now", created_at=times.now(-30))
    page = admin_client.get(url("job_change", job.pk))
    titles = [event.title for event in page.context["timeline"].events]
    assert titles == ["Entered the ledger", "Attempt 1: Error", "Ran now", "Attempt 2: Timeout", "Succeeded"]
    assert "HTTP 503 is transient" in text(page)


def test_a_pause_refuses_a_past_end_and_doubts_a_name_that_nobody_knows(admin_client):
    make_job()
    assert "must be in the future" in text(admin_client.post(url("pause_add"), {"until": "2001-01-01"}))
    assert not Pause.objects.exists()
    assert "Did you mean “erp”?" in text(admin_client.post(url("pause_add"), {"policy": "ERP "}, follow=True))
