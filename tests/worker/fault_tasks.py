"""Jobs that wait, die or fail on cue, and note in the journal what they did."""

import ctypes
import os
import resource
import signal
import sys
import time

from celery import shared_task, signals
from celery.worker.request import Request
from django.db import connection, transaction

from celery_resilient import Policy, ResilientTask, TrackedTask
from tests.project.journal import note, read

PROMPT = Policy("prompt", max_attempts=3, delay=0.1)
SPACED = Policy("spaced", max_attempts=3, delays=[7], jitter="none")


def let_go(name):
    note(f"{name} may end")


def _hold(name):
    run = note(name)
    while not read(f"{name} may end"):
        time.sleep(0.05)
    note(f"{name} ended", run=run)
    return run


def _segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


DEATHS = {
    "sigkill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": _segfault,
    "sys.exit": lambda: sys.exit(3),
    "whole worker": lambda: os.killpg(0, signal.SIGKILL),
}


def _die(name, how, times):
    if (run := note(name)) <= times:
        DEATHS[how]()
    return run


held = shared_task(base=ResilientTask, policy=PROMPT, name="held")(_hold)
held_tracked = shared_task(base=TrackedTask, name="held_tracked")(_hold)
held_late = shared_task(base=TrackedTask, acks_late=True, name="held_late")(_hold)
held_plain = shared_task(name="held_plain")(_hold)

dying = shared_task(base=ResilientTask, policy=PROMPT, name="dying")(_die)
dying_tracked = shared_task(base=TrackedTask, name="dying_tracked")(_die)
dying_late = shared_task(base=TrackedTask, acks_late=True, reject_on_worker_lost=True, name="dying_late")(
    _die
)

dying_once_only = shared_task(
    base=ResilientTask, policy=Policy("once", max_crashes=1), name="dying_once_only"
)(_die)


@shared_task(base=ResilientTask, policy=PROMPT)
def quick_or_held(name):
    (_hold if name == "long" else note)(name)


@shared_task
def slow_plain(name, seconds):
    note(name)
    time.sleep(seconds)


class Watchful(Request):
    def on_failure(self, exc_info, *args, **kwargs):
        note(f"{self.args[0]} was seen to fail")
        super().on_failure(exc_info, *args, **kwargs)


dying_watched = shared_task(
    base=ResilientTask, policy=PROMPT, Request=Watchful, retry_on_worker_lost=True, name="dying_watched"
)(_die)


@shared_task(base=ResilientTask, policy=PROMPT)
def quick(name):
    return note(name)


@shared_task(base=ResilientTask, policy=PROMPT)
def flaky(name, failures):
    if note(name) <= failures:
        raise ConnectionError


_gathered = []


@shared_task(base=ResilientTask, policy=PROMPT)
def gathering(count):
    """Ends only once that many are running in this process."""
    _gathered.append(None)
    while len(_gathered) < count:
        time.sleep(0.2)


@shared_task(base=ResilientTask, policy=SPACED)
def failing_slowly(name):
    note(name)
    raise ConnectionError


@shared_task(base=ResilientTask, policy=Policy("overridden", max_attempts=5, delay=0.1))
def held_under_override(name):
    if _hold(name) == 1:
        raise ConnectionError


@shared_task(base=ResilientTask, policy=PROMPT)
def held_then_flaky(name):
    if _hold(name) == 1:
        raise ConnectionError


@shared_task(base=ResilientTask, policy=PROMPT)
def losing_its_connection(name):
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_terminate_backend(pg_backend_pid())" if note(name) == 1 else "SELECT 1")


@shared_task(base=ResilientTask, policy=PROMPT)
def aborting_its_transaction(name):
    note(name)
    transaction.set_autocommit(False)
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1 / 0")


@shared_task
def errback(request, error, traceback):
    name = request.args[0]
    note(f"{name} errback", error=type(error).__name__, after_runs=len(read(name)))


@signals.worker_init.connect
def _note_failures(**_kwargs):
    signals.task_failure.connect(lambda args, **_: note(f"{args[0]} task_failure"), weak=False)
