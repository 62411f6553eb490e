"""Jobs of three steps and a sleep. A step that was saved must never run again."""

import time
from collections import defaultdict
from functools import partial

from celery import shared_task

from celery_resilient import Policy, ResilientTask, step
from tests.chaos.check import Row
from tests.chaos.record import running

STEPS = ("reserve", "charge", "ship")


@shared_task(base=ResilientTask, name="chaos.steps", policy=Policy("chaos-steps"), ignore_result=True)
def order(number):
    total = number
    for name in STEPS:
        total = step.run(name, partial(_add_one, f"{number}.{name}", total))
        if name == "charge":
            step.delay("pack", 0.2)


def _add_one(name, total):
    with running("steps", name) as run:
        time.sleep(0.01)
        run.value = total + 1
    return run.value


def sends(_seed, jobs):
    return [partial(order.delay, number) for number in range(jobs)]


def check(evidence):
    runs_of = defaultdict(list)
    for run in evidence.runs:
        runs_of[run.job].append(run)
    right = {f"{n}.{name}": n + added for n in range(evidence.jobs) for added, name in enumerate(STEPS, 1)}
    repeats = [(name, found) for name, runs in runs_of.items() for found in evidence.witness.repeats(runs)]
    wrong = [
        name for name, value in right.items() if {run.value for run in runs_of[name]} - {None} != {value}
    ]
    yield Row("never run, or with a wrong value", wrong, is_fault=True)
    yield Row("extra runs tied to a kill", [name for name, found in repeats if found == "explained"])
    yield Row("other extra runs", [name for name, found in repeats if found == "unexplained"], is_fault=True)
