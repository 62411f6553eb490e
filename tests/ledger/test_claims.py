from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from django.core.management import call_command
from django.db import connection, transaction

from celery_resilient.core.checkpoints import Checkpoint, StepStatus
from celery_resilient.core.decision import Cause
from celery_resilient.core.message import Message
from celery_resilient.core.records import ErrorInfo, Finished, NewJob, Outcome
from celery_resilient.core.states import State
from celery_resilient.ledger import ledger
from celery_resilient.worker import writer
from celery_resilient.worker.services import SHUTDOWN
from django_celery_resilient.models import Attempt, DeadLetter, Job, Step
from tests.ledger.support import (
    CRASH,
    MESSAGE,
    claim,
    crash,
    dispatch,
    draft,
    entry,
    record_death,
    row,
    succeed,
)

DONE = Checkpoint("Charge", "run", 1, "", 1_900_000_000.0, StepStatus.DONE, '"paid"')


def test_the_models_need_no_new_migration():
    call_command("makemigrations", "django_celery_resilient", check=True, dry_run=True, verbosity=0)


def test_a_claim_stores_the_message_as_it_arrived():
    stored = row(claim(key="order-🚚"))
    assert (stored.state, stored.key, Message.unpack(stored.message)) == ("claimed", "order-🚚", MESSAGE)


def test_any_text_is_stored_whatever_the_databases_own_character_set():
    job, failure = claim(), ErrorInfo("KeyError", "没有 🚚")
    assert record_death(job, entry()._replace(error=failure))
    assert (DeadLetter.objects.get().error_message, Attempt.objects.get().error_message) == ("没有 🚚",) * 2


class Received:
    def __init__(self, may_repeat=False):
        self.may_repeat = may_repeat


def receive(job, may_repeat=False):
    writer.store({Received(may_repeat): NewJob(job, MESSAGE.pack(), State.QUEUED, 0)})


def test_of_many_copies_of_a_message_one_is_claimed():
    job = draft()
    with ThreadPoolExecutor(8) as threads:
        claims = list(threads.map(lambda _: receive(job) or claim(job), range(16)))
    assert sum(job is not None for job in claims) == 1


def test_a_claim_whose_answer_was_lost_is_found_as_its_workers_orphan():
    job = claim()
    [orphan] = ledger().fleet.orphans("w1", of_the_dead=False)
    assert ledger().jobs.rescue(orphan.id, orphan.token, CRASH._replace(unconfirmed=True))
    assert claim(job).id == job.id


def test_an_equal_message_that_was_not_redelivered_is_another_job():
    first, second = claim(), draft()
    second.id = first.id
    receive(second, may_repeat=True)
    assert (second.id != first.id, Job.objects.count()) == (True, 2)


def test_the_next_holder_finds_the_jobs_progress(time):
    job = claim(partition="acme")
    job.progress = replace(job.progress, failures=2, retries=1, started_at=time.now)
    assert ledger().jobs.reschedule(job, entry(after=0))
    again = claim(job)
    assert (again.progress, again.labels, again.idempotency_key) == (
        job.progress,
        job.labels,
        job.idempotency_key,
    )


@pytest.mark.parametrize(
    "write",
    [
        lambda job: ledger().jobs.reschedule(job, entry(after=5), checkpoint=DONE),
        lambda job: ledger().jobs.record_attempt(job, entry(after=0)),
        lambda job: ledger().jobs.record_outcome(job, Outcome(State.SUCCEEDED)),
        record_death,
        crash,
        lambda job: ledger().steps.save(job, DONE),
        succeed,
    ],
)
def test_a_holder_that_was_replaced_can_write_nothing(write):
    old = claim()
    crash(old)
    claim(old)
    before = Job.objects.values().get()
    assert not write(old)
    assert Job.objects.values().get() == before
    assert not any(model.objects.exists() for model in (Attempt, DeadLetter, Step))


def test_a_rescue_counts_a_crash_and_leaves_a_note_for_the_next_holder(time):
    job = claim()
    crash(job)
    again = dispatch()[0].job
    assert (again.progress.crashes, again.progress.started_at, again.interruption) == (1, time.now, CRASH)


def test_a_job_whose_start_was_never_recorded_keeps_its_steps_through_a_shutdown():
    job = claim()
    ledger().steps.save(job, DONE)
    ledger().jobs.rescue(job.id, job.token, SHUTDOWN._replace(unconfirmed=True))
    again = claim(job)
    assert (again.resumed, again.was_interrupted) == (True, True)


def test_a_start_that_met_a_locked_row_is_recorded_later(monkeypatch):
    if connection.vendor == "sqlite":
        pytest.skip("SQLite locks no single rows")
    monkeypatch.setattr(writer, "_LINGER", -1)
    monkeypatch.setattr(writer, "_REPEAT_AFTER", 0)
    job, batches = claim(), writer.BatchWriter(set())
    batches.started(job)
    with transaction.atomic():
        Job.objects.select_for_update().get(pk=job.id)
        batches.round(), batches.round()
    assert row(job).state == "claimed"
    batches.round()
    assert row(job).state == "running"


def test_a_row_that_a_caller_has_locked_delays_the_end_of_no_other_job(monkeypatch):
    if connection.vendor == "sqlite":
        pytest.skip("SQLite locks no single rows")
    monkeypatch.setattr(writer, "_LINGER", -1)
    locked, free = claim(), claim()
    batches = writer.BatchWriter(tokens := {locked.token, free.token})
    for job in (locked, free):
        batches.ended(job.token, Finished.of(job, State.SUCCEEDED, 60, has_steps=True))
    with ThreadPoolExecutor(1) as thread, transaction.atomic():
        Job.objects.select_for_update().get(pk=locked.id)
        thread.submit(batches.round).result(5)
    assert (row(locked).state, row(free).state, tokens) == ("claimed", "succeeded", {locked.token})
    batches.round()
    assert (row(locked).state, tokens) == ("succeeded", set())


def test_a_row_that_a_caller_has_locked_delays_the_return_of_no_other_job():
    if connection.vendor == "sqlite":
        pytest.skip("SQLite locks no single rows")
    locked, free = claim(), claim()
    with ThreadPoolExecutor(1) as thread, transaction.atomic():
        Job.objects.select_for_update().get(pk=locked.id)
        assert thread.submit(ledger().jobs.unclaim, [locked, free]).result(5) == {locked.token}
    assert (row(locked).state, row(free).state) == ("claimed", "queued")


def test_an_outcome_that_celery_has_not_heard_of_outlives_its_holder():
    job, outcome = claim(), Outcome(State.SUCCEEDED, b"\0result")
    ledger().jobs.record_outcome(job, outcome)
    crash(job)
    assert claim(job).outcome == outcome


def test_a_death_that_is_written_twice_is_recorded_once():
    job = claim()
    assert all(record_death(replace(job)) for _ in range(2))
    assert (Attempt.objects.count(), DeadLetter.objects.count()) == (1, 1)


def test_steps_whose_keys_differ_only_in_case_are_different_steps():
    job, other = claim(), DONE._replace(key="charge", position=2)
    assert all(ledger().steps.save(job, checkpoint) for checkpoint in (DONE, other))
    assert ledger().steps.load(job) == [DONE, other]


def test_a_finished_step_forgives_earlier_crashes():
    job = claim()
    crash(job)
    ledger().steps.save(claim(job), DONE)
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
    assert row(job).state == "claimed"


def test_times_survive_a_project_without_time_zone_support(settings, time):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Tokyo"
    job = claim()
    job.progress = replace(job.progress, started_at=time.now)
    ledger().jobs.reschedule(job, entry(after=60))
    time.now += 59
    assert dispatch() == []
    time.now += 1
    assert claim(job).progress.started_at == job.progress.started_at


def test_a_job_that_comes_back_without_end_keeps_its_first_and_last_attempts():
    job, most = claim(), 0
    for cause in [Cause.REQUEUE, Cause.SNOOZE] * 165:
        assert ledger().jobs.reschedule(job, entry(after=0, cause=cause))
        job, most = claim(job), max(most, Attempt.objects.count())
    kept = list(Attempt.objects.values_list("sequence", flat=True))
    assert (most < 270, kept[:20], kept[-200:]) == (True, [*range(1, 21)], [*range(131, 331)])
