"""Each feature through each interface, at two sizes, and among many workers. For any `--database`."""

import itertools
import time
from functools import partial

from django.contrib.auth.models import User
from django.test import Client

from bench import contenders, seeding
from bench.cases.admin import ROOT
from bench.jobs import flow_control, resilient
from bench.lab import Figure, case, run_command, seconds_of, start_worker
from django_celery_resilient.models import Job
from tests.support.stack import eventually

_QUEUED = {"state": "queued", "waiting_for": None}
_IN_BULK = (
    "move --queue celery --to other --force",
    "cancel --task bench.jobs.flow_control.ordered_neighbour",
    "export --all",
)


@case(default=False)
def backlog(lab):
    """calls, pages and commands behind a backlog of 100,000 jobs, over the same behind 10,000"""
    small, large = (_times_behind(lab, lab.size(size)) for size in (10_000, 100_000))
    for name, seconds in large.items():
        yield Figure(name, seconds / small[name], "times", detail=f"{1000 * seconds:.2f} ms")


@case(default=False)
def crowd(lab):
    """16 solo workers that compete for one queue, beside two"""
    for module, job, count in (
        (resilient, "succeed", 20_000),
        (resilient, "steps", 2000),
        (flow_control, "tenants", 10_000),
        (flow_control, "lines", 10_000),
    ):
        few, many = (_rate_of(lab, module, job, lab.size(count), workers) for workers in (2, 16))
        yield Figure(job, many / few, "times", detail=f"{many:,.0f} jobs/s")


def _rate_of(lab, module, job, count, workers):
    """The workers start on another queue, so that none is still starting while the others run jobs."""
    with lab.stack(module) as stack:
        contenders.fill(getattr(module, job), count)
        for _ in range(workers):
            start_worker(stack, "-Q", "other", pool="solo", concurrency=1)
        eventually(lambda: len(stack.app.control.ping(limit=workers)) == workers, timeout=180)
        stack.app.control.add_consumer("celery")
        return contenders.drain(stack, job, count)


def _times_behind(lab, size):
    """Half of the backlog is plain jobs, and half is one tenant's ordered line."""
    with lab.stack(resilient, flow_control, django={"ALLOWED_HOSTS": ["testserver"]}):
        seeding.park(resilient.succeed, (0,), size // 2, time.time(), **_QUEUED)
        seeding.park(flow_control.ordered_neighbour, ("noisy",), size // 2, time.time(), **_QUEUED)
        took = {name: seconds_of(call, 9) for name, call in (_calls() | _pages()).items()}
        for command in ("queues --json", "health", "list jobs --state queued"):
            took[f"resilient {command}"] = seconds_of(partial(run_command, command), 3)
        for command in _IN_BULK:
            took[f"resilient {command.split()[0]}, for each job"] = (
                seconds_of(partial(run_command, command), 1) / size
            )
        return took


def _calls():
    numbers = itertools.count()
    last = Job.objects.filter(task_id=resilient.succeed.delay(0).id)
    return {
        "delay": lambda: resilient.succeed.delay(0),
        "delay, at the end of the line": lambda: flow_control.ordered_neighbour.delay("noisy"),
        "delay, unique": lambda: flow_control.unique.delay(next(numbers)),
        "delay, a duplicate": lambda: flow_control.unique.delay(0),
        "delay, debounced": lambda: flow_control.debounced.delay(0),
        "signal": lambda: last.signal("approval", "ann"),
        "delay and cancel": lambda: Job.objects.filter(task_id=resilient.succeed.delay(0).id).cancel(),
    }


def _pages():
    client = Client()
    client.force_login(User.objects.create_superuser("olga"))
    waiting = Job.objects.get(task_id=flow_control.ordered_neighbour.delay("noisy").id)
    pages = {
        "overview": "overview/",
        "queued jobs": "job/?state=queued",
        "a job in line": f"job/{waiting.pk}/change/",
    }
    return {f"admin: {name}": partial(_get, client, path) for name, path in pages.items()}


def _get(client, path):
    assert client.get(ROOT + path).status_code == 200, path
