"""A project's own base classes, threads, task groups and guards, beside ours."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import copy_context
from unittest import mock

from celery import Task, shared_task
from celery.contrib.django.task import DjangoTask
from celery.exceptions import Ignore, Reject
from django.db import connection, transaction

from celery_resilient import Breaker, PermanentError, Policy, ResilientTask, TrackedTask, step
from celery_resilient.masking import text
from celery_resilient.steps import sites
from tests.project.journal import note, read
from tests.steps import keyed_job

PROMPT = Policy("project", max_attempts=3, delay=0)
HASTY = Policy("project-hasty", max_attempts=1, timeout=1)
FORGETFUL = Policy("project-forgetful", max_attempts=1, keep_succeeded=60, breaker=Breaker(failures=5))


@shared_task(base=ResilientTask, bind=True, policy=PROMPT)
def reads_in_a_thread(self, name, attribute, with_context):
    if self.attempt == 1:
        raise ConnectionError
    with ThreadPoolExecutor() as pool:
        arguments = (copy_context().run, getattr) if with_context else (getattr,)
        note(name, in_thread=pool.submit(*arguments, self, attribute).result(), own=getattr(self, attribute))


@shared_task(base=ResilientTask, policy=PROMPT)
async def ships_in_a_task_group(name, how):
    async def call(what):
        if note(f"{name} {what}") == 1 and what == "ship":
            if how == "timeout":
                await asyncio.sleep(60)
            raise KeyError

    async with asyncio.TaskGroup() as group:
        for what in ("reserve", "ship", "mail"):
            policy = HASTY if what == "ship" else None
            group.create_task(step.arun(what, lambda what=what: call(what), policy=policy))


@shared_task(base=ResilientTask, policy=PROMPT)
async def ignores_in_a_task_group():
    async def member():
        raise Ignore

    async with asyncio.TaskGroup() as group:
        group.create_task(member())


@shared_task(base=ResilientTask, policy=Policy("project-soon", max_attempts=3, delay=0.01))
async def mails_beside_a_failing_charge(name):
    def mail():
        time.sleep(0.1)
        note(f"{name} mail")

    def charge():
        time.sleep(0.03)
        if note(f"{name} charge") < 3:
            raise ConnectionError

    await asyncio.gather(
        asyncio.to_thread(step.run, "mail", mail), asyncio.to_thread(step.run, "charge", charge)
    )


class Ours(DjangoTask):
    pass


class Deferring(Task):
    def apply_async(self, *args, **kwargs):
        transaction.on_commit(lambda: super(Deferring, self).apply_async(*args, **kwargs))


def _notes(name):
    return note(name)


ON_BASES = {
    name: shared_task(base=type("Base", bases, {}), name=name)(_notes)
    for name, bases in {
        "Django's first": (Ours, ResilientTask),
        "deferring first": (Deferring, ResilientTask),
        "deferring last": (ResilientTask, Deferring),
    }.items()
}


@shared_task(base=ResilientTask, bind=True, policy=PROMPT)
def notes(self, name):
    note(name, tenant=self.request.get("tenant"))


def forbid_the_ledger(execute, sql, *more):
    assert "resilient" not in sql
    return execute(sql, *more)


@shared_task(base=ResilientTask)
def guarded(name):
    with connection.execute_wrapper(forbid_the_ledger):
        step.run("plain", lambda: note(name))
        step.run("atomic", lambda: notes.delay_on_commit(name).id, atomic=True)


@shared_task(base=ResilientTask)
def keyed(name):
    """It resumes as if after a deploy whose masking rules take every name for a secret's."""
    keyed_job.calls.clear()
    sites._sources.clear()
    try:
        with mock.patch.object(text, "looks_secret", return_value=True) if read(name) else nullcontext():
            return keyed_job.body()
    finally:
        note(name, calls=keyed_job.calls)


@shared_task(base=ResilientTask)
def returns_a_lookalike(name, kind):
    note(name, value=repr(step.run("load", lambda: {"__type__": kind, "__value__": 7})))
    step.delay("nap", 0.01)


@shared_task(base=TrackedTask, bind=True, autoretry_for=(Exception,), max_retries=5, default_retry_delay=0)
def retried(self, name, how):
    note(name)
    if how == "by hand":
        raise self.retry(max_retries=1, exc=KeyError())
    raise {"blip": ConnectionError(), "permanent": PermanentError(), "reject": Reject(requeue=False)}[how]


@shared_task(base=ResilientTask, policy=FORGETFUL)
def calls_out(fails):
    if fails:
        raise ConnectionError


@shared_task(base=ResilientTask)
def has_a_bug():
    raise IndexError


@shared_task(base=ResilientTask, bind=True, key=lambda shop: f"key-{shop}", partition=lambda shop: shop)
def moves_shop(self, shop):
    if shop == "old":
        raise self.retry(args=["new"], countdown=3600)
