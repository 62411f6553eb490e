import os
import signal
import time
from contextlib import suppress

from celery import shared_task
from django.apps import apps
from django.db import transaction

from celery_resilient import Policy, ResilientTask, step
from tests.project.journal import note

QUICK = Policy("steps-quick", delay=0.05, jitter="none")
DEAF = Policy("steps-deaf", timeout=0.2, delay=0, max_attempts=2)


def groups():
    return apps.get_model("auth", "Group").objects


def die_once(name):
    if note(name) == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def kill_the_worker_once(name):
    if note(name) == 1:
        os.killpg(0, signal.SIGKILL)


@shared_task(base=ResilientTask, policy=QUICK)
def order(whole_worker):
    die = kill_the_worker_once if whole_worker else die_once

    def effect(what):
        return lambda: note(f"order {whole_worker}", what=what)

    reserved = step.run("reserve", effect("reserve"))
    die(f"after reserve {whole_worker}")
    charged = step.run("charge", effect("charge"))
    die(f"after charge {whole_worker}")
    step.delay("pack", 0.1)
    die(f"after pack {whole_worker}")
    shipped = step.poll(
        "shipped", lambda: note(f"polls {whole_worker}") > 1 and effect("ship")(), interval=0.1
    )
    die(f"after shipped {whole_worker}")
    return reserved, charged, shipped


@shared_task(base=ResilientTask, policy=QUICK)
def interrupted():
    def flaky():
        if note("interrupted", what="flaky") == 2:
            raise ConnectionError

    step.run("first", lambda: note("interrupted", what="first"))
    kill_the_worker_once("after the first")
    step.run("flaky", flaky)
    step.delay("nap", 0.1)
    step.run("last", lambda: note("interrupted", what="last"))


@shared_task(base=ResilientTask, policy=QUICK)
def pays(side):
    def write():
        groups().create(name=f"{side} {note(f'writes {side}')}")
        if side == "after":
            transaction.on_commit(lambda: die_once("after the commit"))
        else:
            connection = transaction.get_connection()
            connection.commit = lambda commit=connection.commit: (die_once("before the commit"), commit())

    step.run("pay", write, atomic=True)


@shared_task(base=ResilientTask, policy=QUICK)
def sleeps(name, seconds):
    step.run(lambda: note(name, what="before"))
    step.delay(seconds)
    return step.run(lambda: note(name, what="after"))


@shared_task(base=ResilientTask, policy=QUICK)
def hangs():
    def deaf():
        note("hangs", what="deaf")
        while True:
            with suppress(BaseException):
                time.sleep(60)

    step.run("first", lambda: note("hangs", what="first"))
    step.run("deaf", deaf, policy=DEAF)


@shared_task(base=ResilientTask, policy=QUICK)
async def awaits(name):
    async def write():
        await groups().acreate(name=f"{name} {note(name)}")
        if note(f"{name} tries") == 1:
            raise ConnectionError

    await step.arun("write", write, atomic=True)
    await step.adelay(0.1)
    return await step.arun("count", groups().filter(name__startswith=name).acount)


@shared_task(base=ResilientTask)
def total(parts):
    return sum(parts)


@shared_task(base=ResilientTask, bind=True, policy=QUICK)
def item(self, number):
    note("items", number=number, args=self.request.args)
    if number == 2:
        die_once("item 2")
    if number == 3 and note("item 3") == 1:
        raise self.retry(countdown=0.05)
    return number


@shared_task(base=ResilientTask, bind=True, policy=QUICK)
def locks(self, name):
    note(name, key=self.idempotency_key, attempt=self.attempt)
    with transaction.atomic():
        groups().create(name=f"{name} was here")
        return groups().select_for_update(nowait=True).get(name=name).pk


@shared_task(base=ResilientTask)
def notes(name):
    return note(name)


@shared_task(base=ResilientTask)
def starts_others(name):
    with transaction.atomic():
        groups().create(name=name)
        value = notes.now(name).result
        notes.delay_on_commit(name)
    return value, groups().filter(name=name).count()
