"""Unique jobs, and the processes that race to send them."""

import multiprocessing
import time
from contextlib import nullcontext

from celery import shared_task

from celery_resilient import Debounce, ResilientTask, Unique, step
from tests.project.journal import note, read

RACERS, EDITS = 50, 2


@shared_task(base=ResilientTask, unique=Unique(remember=600))
def deliver(event):
    note("delivered", event=event)


@shared_task(base=ResilientTask, unique=Debounce(0.1, by="product", max_wait=0.3))
def reindex(product, edit):
    from django.contrib.auth.models import Group

    began, seen = time.time(), Group.objects.count()
    time.sleep(0.2)
    note("reindexed", began=began, seen=seen)


@shared_task(base=ResilientTask, bind=True, unique=Unique(by="name", until="started"), keep_result=True)
def load(self, name):
    def rows():
        note("loading")
        for row in range(100_000):
            self.progress(row + 1, 200_000, "rows")
        while not read("may end"):
            time.sleep(0.05)

    step.run("first", lambda: None)
    step.run("rows", rows, atomic=True)
    return name


def _race(number, barrier):
    from django.contrib.auth.models import Group
    from django.db import transaction

    around = transaction.atomic if number % 2 else nullcontext
    Group.objects.exists()
    barrier.wait()
    with around():
        note("sent", id=deliver.delay("paid").id, in_transaction=bool(number % 2))
    for edit in range(EDITS):
        with around():
            Group.objects.create(name=f"{number}.{edit}")
            reindex.delay("lamp", edit)
            time.sleep(number / 500)  # A transaction commits well after its call.


def race():
    import django

    django.setup()
    from tests.project.app import app

    app.finalize()
    app.producer_pool.connections.connection.transport  # noqa: B018  (One import, and not one in each racer.)
    barrier = multiprocessing.Barrier(RACERS)
    racers = [multiprocessing.Process(target=_race, args=(number, barrier)) for number in range(RACERS)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    raise SystemExit(any(racer.exitcode for racer in racers))
