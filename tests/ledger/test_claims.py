from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from django.core.management import call_command
from django.db import connection, transaction

from celery_resilient.core.decision import Cause, Reason
from celery_resilient.core.identity import Stamp, new_id
from celery_resilient.core.message import Message
from celery_resilient.core.states import State
from celery_resilient.core.records import Checkpoint, Death, ErrorInfo, Interruption, Outcome, StepStatus
from celery_resilient.ledger import ledger
from django_celery_resilient.models import Attempt, DeadLetter, Job, Step
from tests.ledger.support import MESSAGE, claim, dispatch, entry, row, succeed

CRASH = Interruption(Cause.CRASH, "its worker died")
DEATH = Death(Reason.PERMANENT, b"{}")
DONE = Checkpoint("Charge", "run", 1, "", 1_900_000_000.0, StepStatus.DONE, '"paid"')


def test_the_models_need_no_new_migration():
    call_command("makemigrations", "django_celery_resilient", check=True, dry_run=True, verbosity=0)


def test_a_claim_stores_the_message_as_it_arrived():
    stored = row(claim(key="order-🚚"))
    assert (stored.state, stored.key, Message.unpack(stored.message)) == ("running", "order-🚚", MESSAGE)


def test_any_text_is_stored_whatever_the_databases_own_character_set():
    job, failure = claim(), ErrorInfo("KeyError", "没有 🚚")
    assert ledger().jobs.bury(job, entry()._replace(failure=failure), Death(Reason.PERMANENT, b""))
    assert (DeadLetter.objects.get().error_message, Attempt.objects.get().error_message) == ("没有 🚚",) * 2


def test_of_many_copies_of_a_message_one_claims():
    stamp = Stamp(new_id())
    with ThreadPoolExecutor(8) as threads:
        claims = list(threads.map(lambda _: claim(stamp), range(16)))
    assert sum(job is not None for job in claims) == 1


def test_a_claim_whose_answer_was_lost_can_be_repeated():
    job = claim()
    assert claim(Stamp(job.id), token=job.token).id == job.id


def test_an_equal_message_that_was_not_redelivered_is_another_job():
    first = claim()
    assert claim(Stamp(first.id), may_repeat=True).id != first.id
    assert Job.objects.count() == 2


def test_a_message_of_the_ledgers_never_creates_a_job():
    assert claim(Stamp(new_id(), 1)) is None
    assert not Job.objects.exists()


def test_only_the_current_generation_claims_and_it_finds_the_jobs_progress(time):
    job = claim(partition="acme")
    job.progress = replace(job.progress, failures=2, retries=1, started_at=time.now)
    assert ledger().jobs.wait(job, entry(after=0))
    assert claim(Stamp(job.id, 0)) is None
    again = claim(Stamp(job.id, 1))
    assert (again.progress, again.labels, again.idempotency_key) == (
        job.progress,
        job.labels,
        job.idempotency_key,
    )


@pytest.mark.parametrize(
    "write",
    [
        lambda job: ledger().jobs.wait(job, entry(after=5), checkpoint=DONE),
        lambda job: ledger().jobs.again(job, entry(after=0)),
        lambda job: ledger().jobs.conclude(job, Outcome(State.SUCCEEDED)),
        lambda job: ledger().jobs.bury(job, entry(), DEATH),
        lambda job: ledger().jobs.release(job.token, CRASH),
        lambda job: ledger().steps.save(job, DONE),
        succeed,
    ],
)
def test_a_holder_that_was_replaced_can_write_nothing(write):
    old = claim()
    ledger().jobs.release(old.token, CRASH)
    claim(Stamp(old.id, 1))
    before = Job.objects.values().get()
    assert not write(old)
    assert Job.objects.values().get() == before
    assert not any(model.objects.exists() for model in (Attempt, DeadLetter, Step))


def test_a_release_counts_a_crash_and_leaves_a_note_for_the_next_holder(time):
    job = claim()
    ledger().jobs.release(job.token, CRASH)
    [outgoing] = dispatch()
    again = claim(outgoing.stamp)
    assert (again.progress.crashes, again.progress.started_at, again.interruption) == (1, time.now, CRASH)


def test_an_untold_outcome_outlives_its_holder():
    job, outcome = claim(), Outcome(State.SUCCEEDED, b"\0result")
    ledger().jobs.conclude(job, outcome)
    ledger().jobs.release(job.token, CRASH)
    assert claim(Stamp(job.id, 1)).outcome == outcome


def test_a_death_that_is_written_twice_is_recorded_once():
    job = claim()
    assert all(ledger().jobs.bury(job, entry(), DEATH) for _ in range(2))
    assert (Attempt.objects.count(), DeadLetter.objects.count()) == (1, 1)


def test_steps_whose_keys_differ_only_in_case_are_different_steps():
    job, other = claim(), DONE._replace(key="charge", position=2)
    assert all(ledger().steps.save(job, checkpoint) for checkpoint in (DONE, other))
    assert ledger().steps.load(job) == [DONE, other]


def test_a_finished_step_forgives_earlier_crashes():
    job = claim()
    ledger().jobs.release(job.token, CRASH)
    ledger().steps.save(claim(Stamp(job.id, 1)), DONE)
    assert row(job).crashes == 0


def test_success_erases_the_payload_and_the_step_values():
    job = claim(arguments="(7,) {}")
    ledger().steps.save(job, DONE)
    succeed(job)
    assert (row(job).message, row(job).arguments, Step.objects.get().value) == (None, "", None)


def test_a_rollback_of_the_tasks_own_transaction_leaves_the_ledger_alone():
    if connection.vendor == "sqlite":
        pytest.skip("on SQLite a thread inside a transaction writes on that connection")
    with transaction.atomic():
        job = claim()
        transaction.set_rollback(True)
    assert row(job).state == "running"


def test_times_survive_a_project_without_time_zone_support(settings, time):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Tokyo"
    job = claim()
    job.progress = replace(job.progress, started_at=time.now)
    ledger().jobs.wait(job, entry(after=60))
    time.now += 59
    assert dispatch() == []
    time.now += 1
    assert claim(dispatch()[0].stamp).progress.started_at == job.progress.started_at
