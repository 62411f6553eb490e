"""What is hidden of a job that has secrets, who may see it, and when it is erased."""

import logging
from contextlib import suppress

import pytest
from celery import shared_task
from django.utils import timezone

from celery_resilient import Breaker, PermanentError, Policy, ResilientTask, step
from celery_resilient.core.identity import derived_id
from celery_resilient.core.text import digest
from django_celery_resilient.models import Action, Attempt, Circuit, DeadLetter, Job, Pause, Signal, Step
from tests.secrets import tasks
from tests.secrets.support import (
    PLACES,
    STEP_VALUES,
    command,
    found_in,
    job_pages,
    page,
    planted,
    send,
    staff,
)

SECRET = planted(1)
LEAKS = [leak for leak in tasks.LEAKS if leak != "failing row"]


@pytest.fixture
def kit(resilient, caplog):
    caplog.set_level(logging.INFO)
    resilient.allow_letters()
    return resilient


def logged(caplog):
    return [caplog.text, *(repr(vars(record)) for record in caplog.records)]


@pytest.mark.parametrize("place", [*PLACES, *STEP_VALUES], ids=str)
def test_a_secret_is_not_shown_wherever_it_was(kit, caplog, place):
    result = send(place, "raise", "start", SECRET)
    kit.drain()
    assert found_in([*job_pages(), *logged(caplog)]) == []
    assert kit.job(result).row.letter.error_type.endswith("PermanentError")


@pytest.mark.parametrize("leak", LEAKS)
def test_a_secret_is_not_shown_however_it_gets_out(kit, caplog, leak):
    send("sensitive", leak, "upper", SECRET)
    kit.drain()
    assert kit.job().state == ("succeeded" if leak == "result" else "dead")
    assert found_in([*job_pages(), *logged(caplog)]) == []


@pytest.mark.parametrize("leak", ["raise", "result"])
def test_a_job_that_runs_in_its_caller_logs_no_secret(kit, caplog, leak):
    with suppress(PermanentError):
        tasks.leaks.now(leak, "upper", card=SECRET)
    assert tasks.leaks.name in caplog.text
    assert found_in(logged(caplog)) == []


def test_the_type_frames_and_decision_stay_and_the_message_takes_the_payload_permission(kit):
    send("sensitive", "cause", "start", SECRET)
    kit.drain()
    letter = DeadLetter.objects.get()
    shown = page(staff(payload=False), "deadletter_change", letter.pk)
    assert all(text in shown for text in ("RuntimeError", "ValueError", "in _cause", "message hidden"))
    assert letter.why
    assert letter.error_message.startswith("(message hidden")

    assert f"ValueError: {SECRET[:14]}" in page(staff(payload=True), "deadletter_payload", letter.pk)
    [revealed] = command("show", letter.pk, "--reveal", "--json")
    assert (
        revealed["letter"]["error_message"]
        == revealed["attempts"][-1]["error_message"]
        == "the vendor said no"
    )
    assert Action.objects.filter(verb="reveal").count() == 2


@shared_task(base=ResilientTask)
def ordinary(*_given, password=None, **_named):
    charge = step.run("charge", lambda: "ch_3NxAbCdEfGh12345678")
    step.run(f"mail-{charge[-2:]}", lambda: {"id": 7})
    raise PermanentError("no such order")


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ([7, "ann"], {"idempotency_key": "abc", "max_tokens": 5, "s3_key": "a/b", "country_code": "DE"}),
        ([timezone.localtime(), {1: 2}, "word " * 1000, list(range(2000))], {}),
        ([tasks.echoes.s(5)], {"password": None}),
    ],
)
def test_a_job_with_no_secret_hides_nothing(kit, args, kwargs):
    ordinary.delay(*args, **kwargs)
    kit.drain()
    assert DeadLetter.objects.get().error_message == "no such order"
    assert kit.job().steps == ["charge", "mail-78"]


def test_what_the_sender_hid_stays_hidden_beside_a_secret_that_it_quoted(kit):
    tasks.pays.apply_async([planted(2), "DE02" * 500], argsrepr=f"(<hidden>, '{'DE02' * 100}...')")
    kit.drain()
    assert found_in(job_pages()) == []
    assert "DE02" not in kit.job().row.arguments


@shared_task(
    base=ResilientTask,
    policy=Policy("keyed-vendor", max_attempts=9, delay=500, breaker=Breaker(failures=1)),
    key=lambda order, api_key: f"order-{order}",
    partition=lambda order, api_key: api_key[-14:].lower(),
)
def calls_vendor(order, api_key):
    if api_key == SECRET:
        raise ConnectionError(f"{api_key.upper()} is refused")


def test_a_secret_partition_has_its_own_breaker_and_pause_beside_a_key_that_is_shown(kit):
    calls_vendor.delay(1, SECRET)
    kit.advance()
    held, other = calls_vendor.delay(2, SECRET), calls_vendor.delay(3, planted(2))
    kit.advance()
    assert (kit.job(held).state, kit.job(other).state) == ("held", "succeeded")
    assert kit.job(held).row.key == "order-2"
    assert Circuit.objects.get().partition == kit.job(held).row.partition

    command("pause", "--partition", planted(2)[-14:].lower())
    paused = calls_vendor.delay(4, planted(2))
    kit.advance()
    assert kit.job(paused).state == "held"
    client = staff(payload=False)
    assert "ConnectionError" in page(client, "circuit_changelist")
    assert found_in(page(client, f"{name}_changelist") for name in ("circuit", "pause", "action")) == []
    assert command("reset", "--partition", SECRET[-14:].lower(), "--json")["count"] == 1


def test_a_pause_that_names_a_secret_partition_in_the_clear_still_holds(kit):
    Pause.objects.create(partition=SECRET[-14:].lower())
    calls_vendor.delay(1, SECRET)
    kit.advance()
    assert kit.job().row.waiting_for == "pause"


def test_a_job_is_found_and_erased_by_a_key_that_was_made_from_a_secret(kit):
    wanted, key = send("sensitive", "raise", "whole", SECRET), f"user-{SECRET[-14:]}"
    send("sensitive", "raise", "whole", planted(2))
    kit.drain()
    for model in (Job, DeadLetter):
        assert model.objects.get(key=key).task_id == model.objects.get(key__in=[key]).task_id == wanted.id
        assert model.objects.exclude(key=key).count() == 1
    assert [job["task_id"] for job in command("show", key, "--json")] == [wanted.id]
    assert command("erase", key, "--json")["count"] == 1


@pytest.mark.parametrize("stored_as", ["now", "in the clear", "with less of it written in the code"])
def test_a_step_key_made_from_a_secret_matches_however_it_was_stored(kit, stored_as):
    result = tasks.sleeps.delay(SECRET)
    kit.advance()
    first = Step.objects.get(position=1)
    assert first.key.startswith("send-hidden-")
    key = {"now": first.key, "in the clear": f"send-{SECRET}"}.get(stored_as, first.key.removeprefix("send-"))
    Step.objects.filter(position=1).update(key=key, slot=digest(key), value='["saved"]')
    kit.drain()
    assert result.get() == ["saved", f"check-{SECRET}"]


def test_a_hidden_step_has_the_idempotency_key_that_it_would_have_had_in_the_clear(kit):

    result = tasks.sleeps.delay(SECRET)
    kit.drain()
    assert result.get()[0] == derived_id(kit.job().row.idempotency_key, 0, f"send-{SECRET}")


@pytest.mark.parametrize("end", ["succeeded", "cancelled"])
def test_success_and_cancelling_erase_step_values_and_withheld_errors(kit, end):
    tasks.sleeps.delay(SECRET)
    kit.advance()
    Job.objects.all().signal("unheard", SECRET)
    assert Step.objects.exclude(value=None).count() == 2
    if end == "cancelled":
        command("cancel", "--all")
    kit.drain()
    assert kit.job().state == end
    assert not Step.objects.exclude(value=None).exists()
    assert Signal.objects.get().value is None
    assert not Attempt.objects.exclude(error_payload=None).exists()


@pytest.mark.parametrize("name", ["card", "first"])
def test_a_discard_erases_every_error_message(kit, name):
    tasks.leaks.delay("transient", "start", **{name: SECRET})
    kit.drain()
    assert found_in([repr(list(Attempt.objects.values()))])
    DeadLetter.objects.all().discard()
    columns = ("error_message", "traceback", "error_payload", "error_type")
    left = {*Attempt.objects.values_list(*columns), *DeadLetter.objects.values_list(*columns)}
    assert left == {("", "", None, "ConnectionError")}
