"""Loaded into a worker, it kills the whole worker once before each step of the shop but the first."""

import os
import signal
from functools import partial
from types import SimpleNamespace

from celery import signals

from celery_resilient import step
from tests.project import journal


def _step(method, key, *args, **kwargs):
    if key != "reserve" and key not in [kill.before for kill in journal.read("kill")]:
        journal.note("kill", before=key)
        os.killpg(os.getpgrp(), signal.SIGKILL)
    return getattr(step, method)(key, *args, **kwargs)


@signals.worker_init.connect
def _sabotage(**_kwargs):
    from resilient_demo import tasks

    tasks.step = SimpleNamespace(**{method: partial(_step, method) for method in ("run", "delay", "poll")})
