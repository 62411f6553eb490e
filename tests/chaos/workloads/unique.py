"""Unique and debounced calls, in and out of transactions. No key runs twice at once, and no edit is lost."""

import time
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from itertools import pairwise

from celery import shared_task
from django.db import transaction

from celery_resilient import Debounce, Policy, ResilientTask, Unique
from tests.chaos.check import Row
from tests.chaos.record import running

POLICY = Policy("chaos-unique")
CALLS_AN_EVENT, EDITS_A_PRODUCT = 3, 4
"""A later edit would hide the loss of an earlier one, so each product gets only one burst."""


@shared_task(
    base=ResilientTask,
    name="chaos.unique",
    policy=POLICY,
    ignore_result=True,
    key="event",
    unique=Unique(remember=86400),
)
def deliver(event):
    with running("unique", f"event-{event}"):
        time.sleep(0.02)


@shared_task(
    base=ResilientTask,
    name="chaos.debounced",
    policy=POLICY,
    ignore_result=True,
    unique=Debounce(0.3, by="product", max_wait=1),
)
def reindex(product, version):
    with running("unique", f"product-{product}", version=version):
        time.sleep(0.1)


def sends(_seed, jobs):
    return [partial(send, number) for number in range(jobs) for send in (_call, _edit)]


def _call(number):
    with transaction.atomic() if number % 2 else nullcontext():
        deliver.delay(number // CALLS_AN_EVENT)


def _edit(number):
    with transaction.atomic() if number % 2 else nullcontext():
        reindex.delay(number // EDITS_A_PRODUCT, number)


def check(evidence):
    from django_celery_resilient.models import Job

    runs_of, witness = defaultdict(list), evidence.witness
    for run in evidence.runs:
        runs_of[run.job].append(run)
    events = {f"event-{number // CALLS_AN_EVENT}" for number in range(evidence.jobs)}
    last_edits = {f"product-{number // EDITS_A_PRODUCT}": number for number in range(evidence.jobs)}
    unsent = [name for name in events if not any(run.value for run in runs_of[name])]
    yield Row("events never delivered", unsent, is_fault=True)
    lost = [
        name
        for name, version in last_edits.items()
        if not any(run.value and run.notes["version"] == version for run in runs_of[name])
    ]
    yield Row("last edits never indexed", lost, is_fault=True)
    overlaps = [name for name, runs in runs_of.items() for pair in pairwise(runs) if witness.overlap(*pair)]
    yield Row("runs beside a twin", overlaps, is_fault=True)
    # A `crashed` letter frees its key, so its replay is a second job.
    replayed = Job.objects.filter(task_name=deliver.name, replays__gt=0).values_list("key", flat=True)
    repeats = [
        (name, found)
        for name in events - {f"event-{key}" for key in replayed}
        for found in witness.repeats(runs_of[name], batched=True)
    ]
    yield Row("extra runs tied to a kill", [name for name, found in repeats if found == "explained"])
    yield Row("other extra runs", [name for name, found in repeats if found == "unexplained"], is_fault=True)
