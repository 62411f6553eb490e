"""`step.wait_for`, and the signals that end it."""

from datetime import UTC, datetime

import pytest
from django.db import transaction

from celery_resilient import StepError, StepFailed, step
from celery_resilient.core.workflows import LARGEST_SIGNAL
from django_celery_resilient.ledger import workflows
from django_celery_resilient.models import Job, Signal
from tests.steps import scripted
from tests.workflows.tasks import DAY, order, ran


@pytest.mark.parametrize("reruns", [False, True])
def test_an_order_waits_for_its_approval_and_then_ships(resilient, reruns):
    if reruns:
        resilient.rerun_after_every_step()
    result = order.delay([1, 2, 3])
    resilient.advance(2 * DAY)
    job = resilient.job().row
    assert (job.state, job.waiting_for, ran) == ("held", "signal", ["charge"])
    assert Job.objects.filter(key="order-7").signal("approval", "ann") == 1
    resilient.advance()
    assert (result.get(), ran) == (["ann", [2, 4, 6], "shipped"], ["charge", 1, 2, 3, "ship"])


def test_a_timeout_is_a_failed_step_at_its_very_time(resilient):
    order.delay([1])
    resilient.advance(3 * DAY - 1)
    assert ran == ["charge"]
    resilient.advance(1)
    letter = resilient.letter()
    assert (ran, letter.reason, letter.step) == (["charge", "refund"], "timeout", "approval")
    assert "no signal 'approval' came within 3 d" in letter.why


def test_early_signals_are_kept_and_received_in_order_by_name(resilient, start):
    when = datetime(2030, 1, 2, tzinfo=UTC)
    resilient.rerun_after_every_step()
    result = start(lambda: [step.wait_for("vote") for _ in range(3)] + [step.wait_for("last", "close")])
    for name, value in (("close", when), ("vote", 1), (" Vote ", None)):
        resilient.signal(name, value)
    resilient.drain()
    assert resilient.job().steps == ["vote", "vote (2)"]
    resilient.signal("vote", 3)
    resilient.drain()
    assert result.get() == [1, None, 3, when]


def test_a_signal_that_comes_between_the_look_and_the_wait_is_not_lost(resilient, start):
    def body():
        try:
            return step.wait_for("go")
        finally:
            resilient.signal("go", "in time", id=1)
            workflows.attend_due()  # Its check is answered while the job still runs.

    result = start(body)
    resilient.drain()
    assert result.get() == "in time"


def test_a_repeated_id_counts_once_even_after_the_job_has_finished(resilient, start):
    start(lambda: step.wait_for("go"))
    assert [Job.objects.signal("go", id=7), Job.objects.signal("go", id="7")] == [1, 0]
    resilient.drain()
    assert (resilient.job().state, Job.objects.signal("go", id=7), Signal.objects.count()) == (
        "succeeded",
        0,
        1,
    )
    with pytest.raises(Job.DoesNotExist, match="'go'"):
        Job.objects.signal("go", id=8)


def test_a_signal_is_rolled_back_with_its_senders_transaction(resilient, start):
    start(lambda: step.wait_for("go"))
    with transaction.atomic():
        Job.objects.signal("go")
        transaction.set_rollback(True)
    resilient.drain()
    assert resilient.job().state == "held"


def test_another_signal_wakes_nothing_and_values_are_erased_at_the_end(resilient, start):
    start(lambda: step.wait_for("go"))
    resilient.drain()
    resilient.signal("other", "private")
    resilient.drain()
    assert len(resilient.job().history) == 1
    resilient.signal("go", "private")
    resilient.drain()
    assert list(Signal.objects.values_list("step", "value")) == [("", None), ("go", None)]


def test_a_signal_of_the_stated_size_passes_and_a_larger_one_is_refused(resilient, start):
    result = start(lambda: len(step.wait_for("file")))
    with pytest.raises(ValueError, match=r"signal 'file' has 1,048,577 bytes and the limit is 1,048,576"):
        resilient.signal("file", "x" * (LARGEST_SIGNAL - 1))
    resilient.signal("file", "x" * (LARGEST_SIGNAL - 2))
    resilient.drain()
    assert result.get() == LARGEST_SIGNAL - 2


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("go", object(), "'go' cannot be saved"), (" ", 1, "name must be"), (None, 1, "name must be")],
)
def test_a_bad_signal_is_refused(resilient, start, name, value, message):
    start(int)
    with pytest.raises(ValueError, match=message):
        resilient.signal(name, value)


def test_a_timeout_given_by_position_is_named_as_the_mistake(resilient, start):
    start(lambda: step.wait_for("approval", 60))
    resilient.drain()
    assert "'approval'" in resilient.letter().error_message
    assert "timeout=" in resilient.letter().error_message


def test_now_leaves_the_wait_to_the_workers(resilient):
    result = order.now([1])
    assert (ran, result.ready()) == (["charge"], False)
    resilient.signal("approval", "bo")
    resilient.drain()
    assert result.get() == ["bo", [2], "shipped"]


def test_in_eager_mode_a_wait_times_out_or_says_that_it_never_would():
    with pytest.raises(StepFailed, match="no signal"):
        order.apply([[1]], throw=True)
    with pytest.raises(StepError, match="'go' would wait for ever"):
        scripted.task.apply([scripted.number_of(lambda: step.wait_for("go"))], throw=True)


def test_signals_are_encrypted_at_rest(resilient, start, settings):
    settings.CELERY_RESILIENT_ENCRYPTION_KEYS = ["MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY="]
    result = start(lambda: step.wait_for("go"))
    resilient.signal("go", "private")
    assert Signal.objects.get().value.startswith("enc:")
    resilient.drain()
    assert result.get() == "private"
