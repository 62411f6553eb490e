"""Jobs that are brief enough for a child to be sent its next one early, and some that are not."""

import os
import time
from pathlib import Path

from celery import shared_task
from celery.worker.control import inspect_command

from celery_resilient import ResilientTask
from tests.project import config
from tests.worker.fault_tasks import PROMPT, _die, _hold

UNTRACKED = "AFTER_THE_DEPLOY_THAT_UNTRACKS"


def runs():
    return sorted(map(int, _path().read_text().split())) if _path().exists() else []


def _brief(number, surprise=""):
    with _path().open("a") as file:
        file.write(f"{number}\n")
    if surprise.startswith("hold"):
        _hold(surprise)
    elif surprise == "slow":
        time.sleep(0.3)
    elif surprise:
        _die(surprise, "sigkill", 1)


brief = shared_task(base=ResilientTask, policy=PROMPT, name="brief")(_brief)
rationed = shared_task(base=ResilientTask, rate_limit="5000/s", name="brief_rationed")(_brief)
untracked = shared_task(base=ResilientTask, tracked=UNTRACKED not in os.environ, name="brief_plain")(_brief)


@inspect_command()
def pool_state(state):
    pool = state.consumer.pool._pool
    free = state.consumer.controller.semaphore.value
    return {"in_pipes": len(pool._cache), "busy": len(pool._busy_workers), "free": free}


def _path():
    return Path(config.read()["folder"], "runs")
