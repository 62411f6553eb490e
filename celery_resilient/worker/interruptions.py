"""Runs that are cut short from outside. The parent only notes why: the job's next holder decides."""

import logging
import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from celery.concurrency.base import BasePool
from celery.exceptions import Terminated, TimeLimitExceeded, WorkerLostError
from celery.worker import state

from celery_resilient.core import clock
from celery_resilient.core.decision import Cause
from celery_resilient.core.records import Interruption
from celery_resilient.execution import describe
from celery_resilient.ledger import ledger
from celery_resilient.worker import hard_kill

if TYPE_CHECKING:
    from celery_resilient.worker.request import Front

logger = logging.getLogger("celery_resilient")

SHUTDOWN = Interruption(Cause.SHUTDOWN, "its worker stopped it")

_NEVER = 365 * 86400.0
_DYING_TAKES = 5.0


class Limits(NamedTuple):
    """Celery's time limits for one run. To a pool, None means the worker's own."""

    hard: float | None
    soft: float | None
    apply: bool


def celery_limits(request: "Front") -> Limits:
    """A policy's timeout takes the place of Celery's limits, wherever those were set."""
    task, worker = request.task, request.node.worker
    if task.follows_policy and ledger().controls.effective(task.code_policy).timeout:
        return Limits(worker.time_limit and _NEVER, worker.soft_time_limit and _NEVER, apply=False)
    hard, soft = request.time_limits
    hard = hard or task.time_limit or worker.time_limit
    soft = soft or task.soft_time_limit or worker.soft_time_limit
    return Limits(hard, soft, apply=bool(hard or soft))


def can_stop_bodies(pool: BasePool) -> bool:
    return getattr(pool.terminate_job, "__func__", None) is not BasePool.terminate_job


def read(request: "Front", error: BaseException) -> Interruption:
    """What the pool's error says of the run."""
    is_dying = isinstance(error, WorkerLostError | Terminated | TimeLimitExceeded)
    folder = is_dying and request.node.backstop_folder
    if last_words := folder and request.worker_pid and hard_kill.last_words(folder, request.worker_pid):
        return last_words
    if isinstance(error, TimeLimitExceeded):
        return Interruption(Cause.TIMEOUT, f"timed out at Celery's hard limit of {error.args[0]} s")
    # A service manager signals the children along with the parent.
    stopping = state.should_stop is not None or state.should_terminate is not None
    if stopping or request._already_cancelled or isinstance(error, Terminated):
        return SHUTDOWN
    return Interruption(Cause.CRASH, f"its process died: {describe.shown(repr(error), 300)}")


def hand_back(request: "Front", interruption: Interruption) -> None:
    """Make the job due again, and only then let the broker forget its message."""
    node, ticket = request.node, request.delivery.ticket
    if node.backstop_folder and interruption.cause is Cause.TIMEOUT:
        _wait_for_exit(request.worker_pid)
    if not (ledger().jobs.release(ticket.token, interruption) or request.recorded or ticket.stamp.generation):
        # It died before its claim. Or after it had let the job go, and then this changes nothing.
        ledger().intake.park([request.parcel(clock.now(), interruption.cause)])
    logger.warning("Task %s[%s] was cut short: %s", request.name, request.id, interruption.why)
    request.free_message()
    node.dispatcher.expect(clock.now())


def _wait_for_exit(pid: int) -> None:
    """Celery reports a hard limit before it kills the child, and attempts must not overlap."""
    give_up = time.monotonic() + _DYING_TAKES
    with suppress(OSError):
        while time.monotonic() < give_up:
            os.kill(pid, 0)
            time.sleep(0.01)
