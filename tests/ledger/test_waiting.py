from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from celery_resilient.core.decision import Reason
from celery_resilient.core.states import State
from celery_resilient.core.records import Death, Finished
from celery_resilient.ledger import ledger
from django_celery_resilient.models import DeadLetter, Job, RetryPolicy
from tests.ledger.support import APP, MESSAGE, claim, dispatch, entry, park, row, succeed

A_DAY = 86400


def test_a_job_goes_out_at_its_time_as_it_came_but_for_its_retries(time):
    job = claim()
    job.progress = replace(job.progress, failures=2, retries=1)
    ledger().jobs.wait(job, entry(after=10))
    assert list(ledger().timers.agenda(APP).lanes.values()) == [time.now + 10]
    time.now += 9.999
    assert dispatch() == []
    time.now += 0.001
    assert [outgoing.message for outgoing in dispatch()] == [MESSAGE.with_headers(retries=3)]


def test_a_job_that_nobody_claims_goes_out_again_at_growing_intervals(time):
    park()
    start, sent = time.now, []
    for _ in range(45):
        sent += [time.now - start for _ in dispatch()]
        time.now += 10
    assert sent == [0, 20, 100, 420]


def test_a_job_that_the_broker_refused_is_due_again_at_once():
    park()
    ledger().timers.put_back(first := dispatch())
    assert dispatch() == first


def test_a_damaged_row_does_not_block_its_lane():
    damaged, sound = park(2)
    Job.objects.filter(pk=damaged.id).update(message=b"junk")
    assert [outgoing.stamp.job_id for outgoing in dispatch()] == [sound.id]


def test_competing_workers_send_each_job_once():
    park(60)
    with ThreadPoolExecutor(4) as threads:
        sent = Counter(
            outgoing.stamp for batch in threads.map(lambda _: dispatch(), range(8)) for outgoing in batch
        )
    assert (len(sent), set(sent.values())) == (60, {1})


def test_one_policys_backlog_stays_in_the_ledger_and_delays_no_other():
    park(400, after=-60, policy="flooded")
    [other] = park(policy="calm")
    assert other.id in [outgoing.stamp.job_id for outgoing in dispatch()]
    assert dispatch() == []
    assert Job.objects.filter(state="waiting").count() == 300


def test_a_lane_is_topped_up_only_once_half_of_its_jobs_in_flight_are_claimed():
    park(400, after=-60)
    sent = [outgoing.stamp.job_id for outgoing in dispatch()]
    Job.objects.filter(pk__in=sent[:49]).update(state="running")
    assert dispatch() == []
    Job.objects.filter(pk__in=sent[:50]).update(state="running")
    assert len(dispatch()) == 50


def test_another_apps_jobs_are_left_to_its_own_workers():
    [theirs] = park(app="billing")
    assert dispatch() == []
    assert [outgoing.stamp.job_id for outgoing in dispatch("billing")] == [theirs.id]


def test_a_policys_jobs_go_out_at_its_pace_whatever_their_queues(time):
    RetryPolicy.objects.create(name="erp", release_per_second=4)
    for queue in ("one", "two"):
        park(30, queue=queue)
    sent = 0
    for _ in range(40):
        sent += len(dispatch())
        time.now += 0.125
    assert 20 <= sent <= 22


def test_a_revoked_job_that_waits_is_cancelled_and_its_message_claims_nothing():
    [job] = park()
    [outgoing] = dispatch()
    ledger().revocations.revoke(APP, ["7"])
    assert (row(job).state, claim(outgoing.stamp)) == ("cancelled", None)


def test_a_job_revoked_as_it_runs_gets_no_other_attempt():
    job = claim()
    ledger().revocations.revoke(APP, ["7"])
    assert not ledger().jobs.wait(job, entry(after=0))
    assert (row(job).state, dispatch()) == ("cancelled", [])


@pytest.mark.parametrize(("revoked", "replayed"), [([], 1), (["7"], 0)])
def test_an_unregistered_letter_replays_itself_unless_it_is_revoked(revoked, replayed):
    job = claim()
    ledger().jobs.bury(job, entry(), Death(Reason.UNREGISTERED, b"{}"))
    ledger().jobs.finish([Finished(job.id, job.token, State.DEAD, 0)])
    ledger().revocations.revoke(APP, revoked)
    ledger().timers.welcome(APP, ["ship"], ["celery"])
    assert len(dispatch()) == replayed


def test_a_finished_job_is_pruned_after_its_time_and_an_open_letter_never(time):
    done, dead = claim(), claim()
    succeed(done, keep=A_DAY)
    ledger().jobs.bury(dead, entry(), Death(Reason.PERMANENT, b"{}"))
    ledger().jobs.finish([Finished(dead.id, dead.token, State.DEAD, A_DAY)])
    time.now += A_DAY - 1
    dispatch()
    assert Job.objects.count() == 2
    time.now += 3650 * A_DAY
    dispatch()
    assert (Job.objects.get().pk.hex, DeadLetter.objects.get().status) == (dead.id, "open")
