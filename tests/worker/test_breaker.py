"""An outage, ridden out by two real workers that share a breaker."""

import pytest
from celery import group

from django_celery_resilient.models import Attempt, Circuit, DeadLetter, Job
from tests.project.journal import note, read
from tests.support.stack import eventually
from tests.worker import breaker_tasks as tasks


@pytest.fixture(scope="module", autouse=True)
def stack(open_shared_stack):
    stack = open_shared_stack(tasks)
    stack.start_worker(concurrency=1, wait=False)
    stack.start_worker(concurrency=1)
    return stack


def test_an_outage_costs_a_few_calls_and_no_letters_while_other_partitions_flow(stack):
    group(tasks.call_vendor.s("sick", number) for number in range(40)).delay()
    probes = Attempt.objects.filter(why__contains="probe spends no attempt")
    eventually(lambda: probes.count() >= 3 and Job.objects.filter(state="held").count() >= 39)
    tasks.call_vendor.delay("healthy", 0)
    eventually(lambda: read("served healthy"))
    # Three open it, the other worker may have one more under way, and one probe may be out.
    assert len(read("refused")) <= 5 + probes.count()

    note("vendor is back")

    eventually(lambda: Circuit.objects.get(partition="sick").state == "closed", timeout=60)
    eventually(lambda: Job.objects.filter(partition="sick", state="succeeded").count() == 40)
    assert sorted(call.number for call in read("served sick")) == list(range(40))
    assert not DeadLetter.objects.filter(partition="sick").exists()
    assert "Breaker supplier changed (open)" in "".join(process.log for process in stack.processes)


def test_errors_that_are_not_transient_never_count():
    for _ in range(6):
        tasks.send_nonsense.delay()
    eventually(lambda: DeadLetter.objects.filter(partition="buggy").count() == 6)
    assert not Circuit.objects.filter(partition="buggy").exists()
