"""A prefork child is sent its next job while it runs a brief one. No job suffers from that."""

from collections import Counter

import pytest
from celery import group
from django.db import connection

from django_celery_resilient.models import Job
from tests.chaos import plan
from tests.chaos.killer import Killer
from tests.support.servers import Postgres, Redis
from tests.support.stack import eventually
from tests.worker import pipelining_tasks as tasks
from tests.worker.fault_tasks import let_go
from tests.worker.faults import assert_no_fault_in, started

AT_REST = {"in_pipes": 0, "busy": 0, "free": 1}


def send(numbers, surprises, task=tasks.brief):
    group(task.s(number, surprises.get(number, "")) for number in numbers).delay()


def pool_of(stack, worker):
    [answer] = stack.app.control.broadcast("pool_state", destination=[worker.name], reply=True, timeout=30)
    return answer[worker.name]


def hold_with_a_next_job(stack, worker):
    """Return the number of jobs sent and the long one's name. On a busy machine it may take some tries."""
    for sent in range(0, 4000, 200):
        send(range(sent, sent + 200), {sent + 150: f"hold {sent}"})
        started(f"hold {sent}")
        if pool_of(stack, worker)["in_pipes"] == 2:
            return sent + 200, f"hold {sent}"
        let_go(f"hold {sent}")
        eventually(lambda: not Job.objects.exclude(state="succeeded").exists())
    raise AssertionError("no child was ever sent a next job")


def test_a_next_job_behind_a_long_one_goes_to_another_worker_and_runs_once(open_stack):
    stack = open_stack(tasks)
    first = stack.start_worker(concurrency=1)
    sent, long = hold_with_a_next_job(stack, first)
    stack.start_worker(concurrency=1)
    eventually(lambda: Job.objects.filter(state="succeeded").count() == sent - 1)
    let_go(long)
    eventually(lambda: pool_of(stack, first) == AT_REST)
    assert tasks.runs() == list(range(sent))
    assert not Job.objects.filter(recorded_attempts__gt=0).exists()
    assert_no_fault_in(first)


@pytest.mark.parametrize(
    ("task", "states"),
    [(tasks.untracked, {"succeeded": 151}), (tasks.rationed, {"succeeded": 150, "running": 1})],
    ids=["no longer tracked", "with a rate_limit"],
)
def test_a_job_that_celery_would_keep_in_memory_is_never_a_next_job(open_stack, task, states):
    stack = open_stack(tasks)
    send(range(200), {150: "hold"}, task)
    stack.start_worker(concurrency=1, env={tasks.UNTRACKED: "1"})
    started("hold")
    eventually(lambda: Counter(Job.objects.values_list("state", flat=True)) == states | {"queued": 49}, 10)
    let_go("hold")
    eventually(lambda: tasks.runs() == list(range(200)))


def test_terminating_a_job_spares_its_childs_next_job(open_stack):
    stack = open_stack(tasks)
    sent, _ = hold_with_a_next_job(stack, stack.start_worker(concurrency=1))
    stack.app.control.revoke(eventually(lambda: Job.objects.get(state="running")).task_id, terminate=True)
    eventually(lambda: Job.objects.filter(state="succeeded").count() == sent - 1)
    assert tasks.runs() == list(range(sent))
    assert not Job.objects.filter(state="succeeded", recorded_attempts__gt=0).exists()


def test_the_next_jobs_of_children_that_die_or_retire_run_once_and_are_charged_no_crash(open_stack):
    stack, dying = open_stack(tasks), [80]
    send(range(250), {number: f"die {number}" for number in dying})
    worker = stack.start_worker("--max-tasks-per-child=100", concurrency=1)
    eventually(lambda: Job.objects.filter(state="succeeded").count() == 250, timeout=60)
    assert tasks.runs() == sorted([*range(250), *dying])
    assert Job.objects.filter(recorded_attempts__gt=0).count() == len(dying)
    eventually(lambda: pool_of(stack, worker) == AT_REST)
    assert_no_fault_in(worker)


def test_a_warm_shutdown_amid_brief_jobs_leaves_each_done_or_queued(open_stack):
    stack = open_stack(tasks)
    send(range(2000), {})
    worker = stack.start_worker(wait=False)
    eventually(lambda: len(tasks.runs()) > 200, timeout=60)
    assert worker.stop() == 0
    assert set(Job.objects.values_list("state", flat=True)) <= {"succeeded", "queued"}
    assert len(tasks.runs()) == Job.objects.filter(state="succeeded").count()


@pytest.mark.extended
def test_kills_amid_brief_jobs_lose_none_and_repeat_only_what_a_killed_child_was_running(open_stack):
    count, strikes = 40_000, [each for each in plan.make_strikes(1, 30) if each.target != "worker"]
    with Redis() as broker, Postgres() as database:
        stack = open_stack(tasks, broker=broker.url, database=database.create_database())
        send(range(count), dict.fromkeys(range(0, count, 500), "slow"))
        with Killer(stack, broker, database) as killer:
            for strike in strikes:
                eventually(lambda at=strike.position: len(tasks.runs()) > at * count, timeout=60)
                killer.strike(strike._replace(downtime=min(strike.downtime, 1)))
            killer.wait_for_servers()
        connection.close()
        eventually(lambda: Job.objects.filter(state="succeeded").count() == count, timeout=90)
        runs, killed = tasks.runs(), sum(each.target == "child" for each in strikes)
        assert (set(runs), killer.exits) == (set(range(count)), 0)
        assert len(runs) - count <= killed
        stack.kill_all()
