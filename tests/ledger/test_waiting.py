from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from celery_resilient.core.decision import Reason
from celery_resilient.core.fleet import WorkerInfo
from celery_resilient.ledger import ledger
from django_celery_resilient.models import DeadLetter, Job, RetryPolicy
from tests.ledger.support import APP, MESSAGE, Worker, claim, dispatch, entry, ids, kill, row, store, succeed

A_DAY = 86400


def test_a_job_is_claimed_at_its_time_with_its_message_and_its_progress(time):
    job = claim()
    job.progress = replace(job.progress, failures=2, retries=1)
    ledger().jobs.reschedule(job, entry(after=10))
    assert list(ledger().maintenance.agenda().lanes.values()) == [time.now + 10]
    time.now += 9.999
    assert dispatch() == []
    time.now += 0.001
    assert [(each.message(), each.job.progress) for each in dispatch()] == [(MESSAGE, job.progress)]


def test_a_job_that_is_given_back_is_due_again_at_once_and_keeps_its_place(time):
    store()
    [first] = dispatch()
    time.now += 1
    [later] = store()
    ledger().jobs.unclaim([first.job])
    assert ids(dispatch()) == [first.job.id, later.id]


def test_a_claim_learns_when_its_lane_is_next_due_so_a_slow_poll_makes_no_job_late(time):
    [first], [second] = store(after=1), store(after=1.25)
    claimer = Worker().claimer()
    time.now += 1
    assert ids(claimer.claim(10)) == [first.id]
    assert claimer.next_due() == time.now + 0.25
    time.now += 0.25
    assert ids(claimer.claim(10)) == [second.id]


def test_a_damaged_row_does_not_block_its_lane():
    damaged, sound = store(2)
    Job.objects.filter(pk=damaged.id).update(message=b"junk")
    assert sound.id in ids(dispatch())


def test_competing_workers_claim_each_job_once():
    store(120)
    with ThreadPoolExecutor(4) as threads:
        claimed = Counter(job for batch in threads.map(lambda _: ids(dispatch()), range(8)) for job in batch)
    assert (len(claimed), set(claimed.values())) == (120, {1})


def test_one_policys_backlog_stays_in_the_ledger_and_delays_no_other():
    store(400, after=-60, task_name="flooded", policy="flooded")
    [other] = store(after=0, task_name="calm", policy="calm")
    claimer = Worker().claimer()
    assert other.id in ids(claimer.claim(10) + claimer.claim(10))
    assert Job.objects.filter(state="waiting").count() == 390


def test_another_apps_jobs_are_left_to_its_own_workers():
    ledger().fleet.register(WorkerInfo("w2", "billing", "host", 1, ("celery",), ("ship",)))
    [theirs] = store(app="billing")
    assert dispatch() == []
    assert ids(dispatch("billing")) == [theirs.id]


def test_a_policys_jobs_go_out_at_its_pace_whatever_their_queues(time):
    RetryPolicy.objects.create(name="erp", release_per_second=4)
    for queue in ("one", "two"):
        store(30, after=0, queue=queue)
    sent = 0
    for _ in range(40):
        sent += len(dispatch())
        time.now += 0.125
    assert 20 <= sent <= 22


def test_a_revoked_job_that_waits_is_cancelled_and_never_claimed():
    [job] = store()
    ledger().revocations.revoke(APP, ["7"])
    assert (row(job).state, dispatch()) == ("cancelled", [])


def test_a_job_revoked_as_it_runs_gets_no_other_attempt():
    job = claim()
    ledger().revocations.revoke(APP, ["7"])
    assert not ledger().jobs.reschedule(job, entry(after=0))
    assert (row(job).state, dispatch()) == ("cancelled", [])


@pytest.mark.parametrize(("revoked", "replayed"), [([], 1), (["7"], 0)])
def test_an_unregistered_letter_replays_itself_unless_it_is_revoked(revoked, replayed):
    kill(claim(), Reason.UNREGISTERED)
    ledger().revocations.revoke(APP, revoked)
    ledger().maintenance.replay_unregistered(APP, ["ship"], ["celery"])
    assert len(dispatch()) == replayed


def test_a_finished_job_is_pruned_after_its_time_and_an_open_letter_never(time):
    done, dead = claim(), claim()
    succeed(done, keep=A_DAY)
    kill(dead)
    time.now += A_DAY - 1
    dispatch()
    assert Job.objects.count() == 2
    time.now += 3650 * A_DAY
    dispatch()
    assert (Job.objects.get().pk.hex, DeadLetter.objects.get().status) == (dead.id, "open")
