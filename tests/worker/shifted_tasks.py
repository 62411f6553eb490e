"""A worker of these tasks reads its clock from the journal, so that a test can set it."""

import time
from contextlib import ExitStack

from celery import shared_task, signals

from celery_resilient import ResilientTask
from celery_resilient.core import clock
from tests.project.journal import note, read

_for_good = ExitStack()


def set_clock(moment):
    note("clock", moment=moment)


def shifted_time():
    latest = read("clock")[-1]
    return latest.moment + time.time() - latest.time


@shared_task(base=ResilientTask)
def notes(name):
    note("ran", job=name)


@signals.worker_init.connect
def _shift_the_clock(sender, **_):
    if __name__ in sender.app.conf.include:
        _for_good.enter_context(clock.replaced(shifted_time))
