from datetime import timedelta

import pytest

from celery_resilient import Breaker, Policy, signals
from celery_resilient.core.breaker import Admission
from celery_resilient.core.checkpoints import Checkpoint, StepStatus
from celery_resilient.ledger import ledger
from django_celery_resilient import times
from django_celery_resilient.ledger import pruning
from django_celery_resilient.models import Circuit, Job, Pause, PrunedSuccesses, RetryPolicy
from tests.ledger import support
from tests.ledger.support import claim, crash, entry, ids, kill, row, store

POLICY = Policy("guarded", breaker=Breaker(failures=3, cooldown=10, max_cooldown=25))


def start(**labels):
    return claim(policy=POLICY.name, **labels)


def dispatch():
    return support.dispatch(policy=POLICY)


def succeed(job, keep=60):
    support.succeed(job, keep, for_breaker=True)


def admit(job, deadline=None):
    cause = ledger().gates.obstacle(job.labels, POLICY)
    return ledger().gates.admit(job, POLICY, entry(cause=cause), deadline) if cause else Admission.FREE


def fail(job):
    was_probe = ledger().gates.failed(job, POLICY)
    ledger().jobs.reschedule(job, entry(after=10_000))
    return was_probe


def open_and_hold(count, **labels):
    for _ in range(3):
        fail(start(**labels))
    jobs = [start(**labels) for _ in range(count)]
    assert [admit(job) for job in jobs] == [Admission.HELD] * count
    return jobs


def probe_after(time, cooldown):
    time.now += cooldown - 1
    assert dispatch() == []
    time.now += 1
    [job] = [each.job for each in dispatch()]
    assert admit(job) is Admission.PROBE
    return job


def test_one_bad_job_cannot_open_the_breaker():
    job = start()
    for _ in range(20):
        ledger().gates.failed(job, POLICY)
    assert admit(start()) is Admission.FREE


def test_failures_among_many_successes_leave_it_closed(time):
    for _ in range(6):
        for outcome in (succeed, succeed, succeed, fail):
            time.now += 1
            outcome(start())
    assert Circuit.objects.get().state == "closed"


def succeed_in_a_step(job, keep):
    ledger().steps.save(job, Checkpoint("call", "run", 1, "", 0, StepStatus.DONE), POLICY)
    support.succeed(job, keep)


@pytest.mark.parametrize("success", [succeed, succeed_in_a_step])
@pytest.mark.parametrize("keep", [1, 60, 86400])
def test_scattered_failures_leave_it_closed_however_soon_successes_are_pruned(time, keep, success):
    for _ in range(5):
        for _ in range(20):
            time.now += 1
            success(start(), keep)
        time.now += 80
        dispatch()
        fail(start())
    assert Job.objects.filter(state="succeeded").count() == (100 if keep == 86400 else 0)
    assert Circuit.objects.get().state == "closed"
    fail(start()), fail(start())
    assert Circuit.objects.get().state == "open"
    time.now += 3601
    pruning.prune_records()
    assert not PrunedSuccesses.objects.exists()


def test_each_partition_has_its_own_breaker():
    open_and_hold(1, partition="acme")
    assert admit(start(partition="Acme")) is Admission.FREE


def test_one_probe_goes_out_after_each_cooldown_which_doubles_up_to_its_cap(time):
    open_and_hold(5)
    for cooldown in (10, 20, 25, 25):
        assert fail(probe_after(time, cooldown))


def test_a_probe_that_dies_is_replaced(time):
    open_and_hold(2)
    first = probe_after(time, 10)
    time.now += 5
    assert dispatch() == []
    kill(first)
    assert probe_after(time, 0.5 + 0.5).id != first.id


def test_a_probe_that_crashed_goes_on_as_the_probe(time):
    open_and_hold(2)
    probe = probe_after(time, 10)
    crash(probe)
    assert ids(dispatch()) == [probe.id]


def test_with_none_held_the_next_job_is_the_probe(time):
    open_and_hold(0)
    time.now += 10
    dispatch()
    assert [admit(start()), admit(start())] == [Admission.PROBE, Admission.HELD]


def test_a_good_probe_releases_the_backlog_on_a_ramp_and_closes_the_breaker(time):
    states = []

    def listen(event, **_):
        states.append(event.reason)

    signals.breaker_changed.connect(listen)
    open_and_hold(41)
    ledger().gates.passed(probe_after(time, 10), POLICY)
    each_second = [0] * 5
    for tick in range(40):
        each_second[tick // 8] += len(dispatch())
        time.now += 0.125
    assert each_second[0] < each_second[1] < each_second[2]
    assert (each_second[0] <= 6, sum(each_second)) == (True, 40)
    assert states == ["open", "recovering", "closed"]


def test_a_ramp_keeps_to_its_window_when_it_is_started_again(time):
    open_and_hold(10)
    RetryPolicy.objects.create(name=POLICY.name, release_per_second=0.1)
    for _ in range(3):
        Circuit.objects.update(state="recovering", due_at=times.now())
        dispatch()
        time.now += 1
    assert Job.objects.filter(state="held").count() == 9


def test_a_relapse_opens_it_again_with_a_longer_cooldown(time):
    open_and_hold(30)
    ledger().gates.passed(probe_after(time, 10), POLICY)
    open_and_hold(1)
    assert probe_after(time, 20)


def test_due_jobs_are_held_without_a_trip_to_a_worker_and_others_pass_them():
    open_and_hold(0, partition="sick")
    store(40, after=-5, policy=POLICY.name, partition="sick")
    [healthy] = store(after=0, policy=POLICY.name, partition="healthy")
    assert ids(dispatch()) == [healthy.id]
    assert Job.objects.filter(state="held", waiting_for="breaker").count() == 40


def test_a_held_jobs_deadline_keeps_running(time):
    RetryPolicy.objects.create(name=POLICY.name, deadline=3)
    open_and_hold(0)
    job = start()
    assert admit(job, deadline=time.now + 3) is Admission.HELD
    time.now += 3
    assert ids(dispatch()) == [job.id]


def test_switching_the_breaker_off_releases_its_jobs(time):
    open_and_hold(1)
    RetryPolicy.objects.create(name=POLICY.name, breaker=False)
    time.now += 10
    assert len(dispatch() + dispatch()) == 1


@pytest.mark.parametrize("scope", [{"policy": "guarded"}, {"task_name": "ship"}, {"partition": "acme"}])
def test_a_pause_holds_only_its_own_jobs_until_its_end(time, scope):
    Pause.objects.create(until=times.now() + timedelta(hours=1), **scope)
    dispatch()
    job, other = start(partition="acme"), claim(policy="other", task_name="bill")
    assert (admit(job), row(job).waiting_for) == (Admission.HELD, "pause")
    assert ledger().gates.obstacle(other.labels, POLICY.override(name="other")) is None
    time.now += 3600
    assert ids(dispatch()) == [job.id]


def test_a_worker_that_has_not_heard_of_a_resume_holds_nothing():
    pause = Pause.objects.create(policy="guarded")
    dispatch()
    held = start()
    admit(held)
    pause.delete()
    assert (admit(start()), row(held).state) == (Admission.FREE, "waiting")


def test_a_closed_breaker_adds_no_query_to_a_healthy_job(django_assert_num_queries):
    open_and_hold(0, partition="sick")
    job, revision = start(partition="healthy"), ledger().maintenance.agenda().revision
    ledger().controls.refresh(revision)
    with ledger().storage.joined(), django_assert_num_queries(0):
        ledger().controls.refresh(revision)
        assert ledger().controls.effective(POLICY) == POLICY
        assert admit(job) is Admission.FREE


def test_a_repeated_admission_does_not_free_a_job_that_the_first_call_held():
    job, pause = start(), Pause.objects.create()
    ledger().controls.reset()
    ledger().controls.refresh()
    record = entry(cause=ledger().gates.obstacle(job.labels, POLICY))
    assert ledger().gates.admit(job, POLICY, record, None) is Admission.HELD
    pause.delete()
    assert ledger().gates.admit(job, POLICY, record, None) is Admission.FENCED
