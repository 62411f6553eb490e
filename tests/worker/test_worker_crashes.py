"""A whole worker is killed or frozen."""

import signal
import time

import pytest

from tests.project.journal import read
from tests.support.stack import eventually
from tests.worker import fault_tasks as tasks
from tests.worker.faults import QUORUM, SHORT_LEASE, causes, job_of, started, stored


def test_on_default_settings_a_killed_workers_running_and_prefetched_jobs_run_again(
    open_stack, record_property
):
    stack = open_stack(tasks)
    doomed = stack.start_worker(concurrency=1)
    running = tasks.held.delay("running")
    started("running")
    time.sleep(1.5)  # Just after a start a worker may claim ahead, and a claimed job is charged the crash.
    prefetched, plain = tasks.quick.delay("prefetched"), tasks.held_plain.delay("plain")
    stored(prefetched)
    eventually(lambda: f"[{plain.id}] received" in doomed.log)
    doomed.kill()
    killed_at = time.time()
    tasks.let_go("running")
    stack.start_worker()

    assert (job_of(running, "succeeded", 120).crashes, job_of(prefetched, "succeeded", 120).crashes) == (1, 0)
    assert (len(read("running")), len(read("prefetched"))) == (2, 1)
    assert read("plain") == [], "a plain task's message is left to the visibility timeout"
    record_property(
        "seconds to recover", max(read(name)[-1].time for name in ("running", "prefetched")) - killed_at
    )


@pytest.mark.parametrize("broker", ["redis", "quorum"])
def test_a_job_that_always_kills_its_worker_becomes_a_letter_while_others_go_on(open_stack, request, broker):
    url = request.getfixturevalue("redis" if broker == "redis" else "rabbitmq").fresh_url()
    stack = open_stack(tasks, broker=url, celery=QUORUM if broker == "quorum" else {}, django=SHORT_LEASE)
    stack.start_worker("-Q", "unused", pool="solo")  # It outlives the others, and so judges them promptly.
    poison = tasks.dying.delay("poison", "whole worker", 99)
    others = [tasks.quick.delay(f"other {number}") for number in range(5)]
    for _ in range(3):
        stack.start_worker(concurrency=1, wait=False).process.wait(60)
    survivor = stack.start_worker(concurrency=1)

    assert job_of(poison, "dead").letter.reason == "crashed"
    assert all(job_of(other, "succeeded") for other in others)
    assert (len(read("poison")), survivor.alive) == (3, True)


def test_after_a_kill_a_tracked_task_runs_again_only_with_acks_late(open_stack):
    stack = open_stack(tasks, django=SHORT_LEASE)
    doomed = stack.start_worker()
    early, late = tasks.held_tracked.delay("early"), tasks.held_late.delay("late")
    started("early"), started("late")
    doomed.kill()
    tasks.let_go("early"), tasks.let_go("late")
    stack.start_worker()

    assert (job_of(early, "dead").letter.reason, job_of(late, "succeeded").crashes) == ("crashed", 1)
    assert (len(read("early")), len(read("late"))) == (1, 2)


def test_a_frozen_worker_cannot_overwrite_its_successors_outcome(open_stack):
    stack = open_stack(tasks, backend="django-db", django=SHORT_LEASE)
    frozen = stack.start_worker()
    succeeding = tasks.held.apply_async(("succeeding",), link=tasks.quick.si("successor"))
    failing = tasks.held_then_flaky.delay("failing")
    started("succeeding"), started("failing")
    frozen.signal_all(signal.SIGSTOP)
    tasks.let_go("succeeding"), tasks.let_go("failing")
    successor = stack.start_worker()
    job_of(succeeding, "succeeded"), job_of(failing, "succeeded"), started("successor")
    successor.stop()

    frozen.signal_all(signal.SIGCONT)
    eventually(lambda: frozen.log.count(" ignored") == 2)
    job_of(tasks.quick.delay("thawed"), "succeeded")
    assert (succeeding.get(), failing.state) == (2, "SUCCESS")
    assert [causes(job_of(result, "succeeded")) for result in (succeeding, failing)] == [["crash"]] * 2
    assert [len(read(name)) for name in ("succeeding", "failing", "successor")] == [2, 2, 1]
