"""A chain's first link, and patches that kill its process at any point between its claim and its end."""

import os
import signal
from pathlib import Path

from celery import shared_task, signals

from celery_resilient import ResilientTask
from tests.project import config
from tests.project.journal import note

_worker = {}


def arm(worker, point, *, whole_worker):
    """Have the worker die, once, when it next reaches the point."""
    _trap(worker.name, point).write_text("whole worker" if whole_worker else "")


def _trap(hostname, point):
    return Path(config.read()["folder"], f"{hostname} {point}")


def reach(point):
    if (trap := _trap(_worker["hostname"], point)).exists():
        victim = 0 if trap.read_text() else os.getpid()
        trap.unlink()
        note(f"died {point}")
        os.kill(victim, signal.SIGKILL)


@shared_task(base=ResilientTask)
def first(name):
    note(name)
    reach("in the body")
    return name


@shared_task(base=ResilientTask)
def second(name):
    note(f"after {name}")
    return f"{name} is done"


def _surround(owner, name, subject):
    original = getattr(owner, name)

    def surrounded(*args, **kwargs):
        reach(f"before {subject}")
        result = original(*args, **kwargs)
        reach(f"after {subject}")
        return result

    setattr(owner, name, surrounded)


@signals.worker_init.connect
def _set_traps(sender, **_kwargs):
    from django_celery_results.backends import DatabaseBackend

    from celery_resilient.celery.dispatcher import Dispatcher
    from celery_resilient.execution.claimed import ClaimedContext
    from django_celery_resilient.ledger import transitions

    _worker["hostname"] = sender.hostname
    _surround(ClaimedContext, "record_start", "the start")
    _surround(transitions, "record_outcome", "the outcome")
    _surround(DatabaseBackend, "store_result", "the result")
    _surround(transitions, "finish", "it is finished")
    _surround(Dispatcher, "_dispatch", "the dispatch")
    _surround(transitions, "insert", "the successor")
