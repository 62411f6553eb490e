"""Celery's revoke reaches jobs wherever they are, and outlives the workers that heard it."""

from datetime import UTC, datetime
from functools import partial

import psutil
import pytest

from django_celery_resilient.models import DeadLetter, Job
from tests.project.journal import note, read
from tests.support.stack import eventually
from tests.worker import revoked_tasks as tasks
from tests.worker.faults import whole_messages
from tests.worker.outcomes import job_in, letter_of, replay, value_of

BY = pytest.mark.parametrize("by", ["id", "stamp"])


@pytest.fixture(scope="module", autouse=True)
def stack(open_shared_stack):
    stack = open_shared_stack(tasks, backend="django-db")
    stack.start_worker()
    return stack


@pytest.fixture
def revoke(stack):
    def revoke(result, by="id", **options):
        control = stack.app.control
        command = partial(control.revoke, result.id)
        if by == "stamp":
            command = partial(
                control.broadcast, "revoke_by_stamped_headers", {"headers": {"own": result.id}} | options
            )
            options = {}
        assert command(reply=True, limit=1, timeout=30, **options)

    return revoke


def stamped(name, then="succeed", **options):
    """A signature that is stamped with its own id."""
    signature = tasks.work.s(name, then).set(**options)
    signature.stamp(own=signature.freeze().id, team="all")
    return signature


def announced(result):
    return [event.terminated for event in eventually(lambda: read(f"revoked {result.id}"))]


def make_due(*results):
    pending = Job.objects.filter(
        task_id__in=[result.id for result in results], state__in=("waiting", "queued")
    )
    return pending.update(due_at=datetime.now(UTC))


@BY
def test_a_waiting_job_is_cancelled_and_celery_is_told_once(revoke, by):
    result, spared = (stamped(f"{name} {by}", countdown=3600).delay() for name in ("waits", "spared"))
    job_in("waiting", task_id=result.id), job_in("waiting", task_id=spared.id)
    revoke(result, by)
    job_in("cancelled", task_id=result.id, message=None)
    value_of(result, "REVOKED")
    assert (announced(result), make_due(result, spared)) == ([False], 1)
    assert value_of(spared) == f"spared {by}"


@BY
def test_a_message_that_was_revoked_before_it_arrived_is_not_parked(revoke, by):
    signature = stamped(f"early {by}", countdown=3600)
    revoke(signature, by)
    with whole_messages():
        result = signature.delay()
    assert announced(result) == [False]
    assert not Job.objects.filter(task_id=result.id).exists()


@BY
@pytest.mark.parametrize(
    ("then", "state", "told"), [("blip", "cancelled", "REVOKED"), ("return", "succeeded", "SUCCESS")]
)
def test_a_running_job_finishes_its_attempt_and_gets_no_other(revoke, by, then, state, told):
    name = f"runs {by} {then}"
    result = stamped(name, then).delay()
    eventually(lambda: read(name))
    revoke(result, by)
    job_in("running", task_id=result.id, revoked=True)
    note(f"{name} may go on")
    job_in(state, task_id=result.id)
    value_of(result, told)
    assert len(read(name)) == 1


@BY
def test_terminate_kills_the_run_and_counts_no_crash(revoke, by):
    result = stamped(f"killed {by}", "return").delay()
    [run] = eventually(lambda: read(f"killed {by}"))
    revoke(result, by, terminate=True)
    job = job_in("cancelled", task_id=result.id)
    eventually(lambda: not psutil.pid_exists(run.pid))
    value_of(result, "REVOKED")
    assert (announced(result), job.crashes, len(read(f"killed {by}"))) == ([True], 0, 1)


@BY
def test_a_replay_goes_past_the_revoked_set(revoke, by):
    note(f"dead {by} may go on")
    result = stamped(f"dead {by}", "bug").delay()
    letter = letter_of(result)
    revoke(result, by)
    # The ledger hears of revocations in order, so this one shows that it has heard of the first.
    later = stamped("later", countdown=3600).delay()
    job_in("waiting", task_id=later.id), revoke(later), job_in("cancelled", task_id=later.id)
    replay(letter)
    assert value_of(result) == f"dead {by}"


def test_revoking_a_replay_opens_its_letter_again(revoke):
    result = tasks.naps_on_replay.delay("nap")
    replay(letter_of(result))
    job_in("waiting", task_id=result.id, waiting_for="snooze")
    revoke(result)
    assert letter_of(result).status == DeadLetter.Status.OPEN


def test_waiting_and_due_jobs_stay_revoked_after_every_worker_has_restarted(stack, revoke):
    def pair(name):
        return [stamped(name, countdown=3600).delay() for _ in range(2)]

    waiting, queued, [spared, _] = pair("never"), pair("never"), pair("spared")
    for result in (*waiting, *queued, spared):
        job_in("waiting", task_id=result.id)
    assert stack.app.control.cancel_consumer("celery", reply=True, limit=1, timeout=30)
    make_due(*queued)
    for by_id, by_stamp in (waiting, queued):
        revoke(by_id), revoke(by_stamp, "stamp")
    stack.processes[0].stop()

    assert make_due(*waiting, spared) == 1
    stack.start_worker()
    assert value_of(spared) == "spared"
    for result in (*waiting, *queued):
        job_in("cancelled", task_id=result.id), value_of(result, "REVOKED")
    assert not read("never")
