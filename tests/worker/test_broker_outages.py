"""The broker is killed in mid-job, and stays away for longer than the lease."""

import time

import pytest

from tests.project.journal import read
from tests.support.servers import RabbitMQ, Redis
from tests.worker import fault_tasks as tasks
from tests.worker.faults import (
    LEASE,
    QUORUM,
    SHORT_LEASE,
    assert_no_fault_in,
    causes,
    job_of,
    started,
    stored,
)

SETTLING = 6  # See `RabbitMQ`.


@pytest.mark.parametrize("kind", ["redis", "rabbitmq with quorum queues"])
def test_nothing_is_lost_no_crash_is_counted_and_work_resumes(open_stack, kind):
    with Redis(durable=True) if kind == "redis" else RabbitMQ() as broker:
        stack = open_stack(
            tasks, broker=broker.url, celery={} if kind == "redis" else QUORUM, django=SHORT_LEASE
        )
        worker = stack.start_worker(concurrency=4)
        time.sleep(0 if kind == "redis" else SETTLING)
        results = [
            tasks.held_late.delay("through"),
            tasks.held.apply_async(("ending",), link=tasks.quick.si("successor")),
            tasks.held_then_flaky.delay("failing"),
            tasks.held.delay("blocking"),
        ]
        started("through"), started("ending"), started("failing"), started("blocking")
        results += [tasks.quick.delay("prefetched"), tasks.quick.apply_async(("waiting",), countdown=2)]
        stored(results[4])

        broker.kill()
        tasks.let_go("ending"), tasks.let_go("failing"), tasks.let_go("blocking")
        time.sleep(1.5 * LEASE)  # The outage.
        broker.start()

        started("successor"), started("prefetched")
        tasks.let_go("through")
        jobs = [job_of(result, "succeeded") for result in results]
        names = ("through", "ending", "successor", "failing", "blocking", "prefetched", "waiting")
        assert [len(read(name)) for name in names] == [1, 1, 1, 2, 1, 1, 1]
        assert ([job.crashes for job in jobs], causes(jobs[0])) == ([0] * 6, [])
        assert (worker.alive, worker.log.count("The broker is away") <= 2) == (True, True)
        assert_no_fault_in(worker)


def test_waiting_jobs_outlive_a_broker_that_comes_back_empty(open_stack):
    with Redis() as broker:
        stack = open_stack(tasks, broker=broker.url, django=SHORT_LEASE)
        stack.start_worker(pool="threads")
        result = tasks.held_then_flaky.delay("failing")
        started("failing")
        broker.kill()
        tasks.let_go("failing")
        job_of(result, "waiting")
        broker.start()
        assert (causes(job_of(result, "succeeded")), len(read("failing"))) == (["error"], 2)
