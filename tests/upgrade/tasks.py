"""Tasks that run on both the release and this code."""

import time
from pathlib import Path

from celery import shared_task

from celery_resilient import PermanentError, Policy, ResilientTask, TrackedTask, step
from tests.project import config
from tests.project.journal import note

SLOW = Policy("upgrade-slow", delay=3600, max_delay=3600, jitter="none")


def is_upgraded():
    return Path(config.read()["folder"], "upgraded").exists()


@shared_task(base=ResilientTask, name="simple")
def simple(name):
    note("ran", job=name)


@shared_task(base=TrackedTask, name="tracked")
def tracked(name):
    note("ran", job=name)


@shared_task(base=ResilientTask, name="routed")
def routed():
    note("ran", job="routed")


@shared_task(base=ResilientTask, name="paused")
def paused():
    note("ran", job="held")


@shared_task(base=ResilientTask, name="dies")
def dies():
    if not is_upgraded():
        raise PermanentError("naïve 😀")
    note("ran", job="letter")


@shared_task(base=ResilientTask, name="flaky", policy=SLOW, bind=True)
def flaky(self):
    if not is_upgraded():
        raise ConnectionError
    note("ran", job=f"retry {self.request.retries}")


@shared_task(base=ResilientTask, name="sleeps")
def sleeps():
    value = step.run(lambda: note("ran", job="before the sleep") and "kept")
    step.delay("nap", 0.1 if is_upgraded() else 3600)
    note("ran", job=f"after the sleep, {value}")


@shared_task(base=ResilientTask, name="hangs")
def hangs():
    if not is_upgraded():
        note("hanging")
        time.sleep(3600)
    note("ran", job="running")


def _on_success(*_args):
    if not is_upgraded():
        note("hanging")
        time.sleep(3600)
    note("ran", job="its hook")


@shared_task(base=ResilientTask, name="hangs_in_hook", on_success=_on_success)
def hangs_in_hook():
    note("ran", job="finishing")
