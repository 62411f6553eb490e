"""Uniqueness and progress with four real workers."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from django.db import connection, transaction
from django.db.models import Sum

from celery_resilient.core.states import UNFINISHED
from django_celery_resilient.models import Duplicates, Job
from tests.project.journal import note, read
from tests.support.stack import eventually
from tests.worker import unique_tasks as tasks


@pytest.fixture(scope="module", autouse=True, params=["postgres", "mariadb"])
def stack(request, open_shared_stack):
    stack = open_shared_stack(tasks, database=request.getfixturevalue(request.param).create_database())
    stack.start_workers(4, pool="threads", concurrency=2)
    yield stack
    stack.kill_all()


def test_fifty_racing_processes_make_one_run_and_lose_no_debounced_edit(stack):
    racers = stack.start("-c", f"from {tasks.__name__} import race; race()")
    assert racers.process.wait(180) == 0, racers.log
    eventually(lambda: not Job.objects.filter(state__in=UNFINISHED).exists())

    delivery = Job.objects.get(task_name=tasks.deliver.name, state="succeeded")
    assert len(read("delivered")) == 1
    assert {call.id for call in read("sent") if not call.in_transaction} <= {delivery.task_id}
    assert delivery.duplicates.absorbed == tasks.RACERS - 1

    runs, edits = read("reindexed"), tasks.RACERS * tasks.EDITS
    assert runs[-1].seen == edits
    assert all(earlier.time <= later.began for earlier, later in pairwise(runs))
    absorbed = Duplicates.objects.filter(job__task_name=tasks.reindex.name).aggregate(all=Sum("absorbed"))
    assert absorbed["all"] + len(runs) == edits > len(runs)


def test_an_open_transaction_holds_up_no_other_caller_and_no_worker():
    def call_elsewhere():
        first = tasks.deliver.delay("refunded")
        eventually(lambda: Job.objects.get(task_id=first.id).state == "succeeded")
        connection.close()

    with ThreadPoolExecutor() as elsewhere, transaction.atomic():
        own = tasks.deliver.delay("refunded")
        elsewhere.submit(call_elsewhere).result(30)
    assert Job.objects.get(task_id=own.id).state == "cancelled"


def test_a_job_in_an_atomic_step_shows_its_progress_and_keeps_its_twin_waiting():
    first = Job.objects.filter(task_id=tasks.load.delay("stock").id)
    eventually(lambda: first.get().progress.percent == 50)
    second = tasks.load.delay("stock")
    eventually(lambda: Job.objects.get(task_id=second.id).waiting_for == "unique")
    assert tasks.load.delay("stock").id == second.id
    assert len(read("loading")) == 1

    note("may end")

    eventually(lambda: Job.objects.get(task_id=second.id).result == "stock")
    assert len(read("loading")) == 2
