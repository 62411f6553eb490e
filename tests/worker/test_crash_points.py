"""A crash at every point of a job's way neither drops nor doubles its successor."""

import pytest

from django_celery_resilient.models import DeadLetter, Job
from tests.project.journal import read
from tests.support.stack import eventually
from tests.worker import crash_point_tasks as tasks
from tests.worker.faults import SHORT_LEASE, job_of

# With the number of times that the body runs.
IN_THE_CHILD = {
    "before the start": 1,
    "after the start": 1,
    "in the body": 2,
    "before the outcome": 2,
    "after the outcome": 1,
    "before the successor": 1,
    "after the successor": 1,
    "after the result": 1,
}
IN_THE_PARENT = {"before the dispatch": 1, "before it is finished": 1}


def send_chain(point, queue="celery"):
    return (tasks.first.s(point).set(queue=queue) | tasks.second.s().set(queue="successors")).delay()


def outcome_of(point, result):
    job_of(result.parent, "succeeded"), job_of(result, "succeeded")
    assert (result.parent.get(), result.get()) == (point, f"{point} is done")
    return {
        "deaths": len(read(f"died {point}")),
        "runs": len(read(point)),
        "successors": len(read(f"after {point}")),
    }


def assert_each_chain_finished_once(chains, runs):
    outcomes = {point: outcome_of(point, result) for point, result in chains.items()}
    assert outcomes == {point: {"deaths": 1, "runs": runs[point], "successors": 1} for point in chains}
    assert (Job.objects.count(), DeadLetter.objects.count()) == (2 * len(chains), 0)


def test_the_child_is_killed(open_stack):
    stack = open_stack(tasks, backend="django-db")
    worker, chains = stack.start_worker(concurrency=1), {}
    for point in IN_THE_CHILD:
        tasks.arm(worker, point, whole_worker=False)
        chains[point] = send_chain(point)
        job_of(chains[point].parent, "succeeded")
    stack.start_worker("-Q", "successors")
    assert_each_chain_finished_once(chains, IN_THE_CHILD)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_the_whole_worker_is_killed(open_stack, request, broker):
    url = request.getfixturevalue(broker).fresh_url()
    stack = open_stack(tasks, broker=url, backend="django-db", django=SHORT_LEASE)
    runs = IN_THE_CHILD | IN_THE_PARENT
    queues = {point: point.replace(" ", "-") for point in runs}
    doomed = {point: stack.start_worker("-Q", queues[point], concurrency=1, wait=False) for point in runs}
    for point, worker in doomed.items():
        tasks.arm(stack.ready(worker), point, whole_worker=True)
    chains = {point: send_chain(point, queues[point]) for point in runs}
    eventually(lambda: not any(worker.alive for worker in doomed.values()))

    stack.start_worker("-Q", ",".join(["successors", *queues.values()]))
    assert_each_chain_finished_once(chains, runs)
