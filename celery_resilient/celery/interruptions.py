"""Attempts that are cut short from outside. The parent only notes why: the job's next holder decides."""

import logging
import os
import time
from contextlib import suppress
from typing import Any, NamedTuple

from celery.concurrency.base import BasePool
from celery.exceptions import Terminated, TimeLimitExceeded, WorkerLostError
from celery.worker import state
from celery.worker.request import Request

from celery_resilient.core.decision import Cause
from celery_resilient.core.records import Interruption, Job
from celery_resilient.execution import error_text, hard_kill
from celery_resilient.ledger import ledger
from celery_resilient.worker.services import SHUTDOWN

logger = logging.getLogger("celery_resilient")

_NEVER = 365 * 86400.0
_DYING_TAKES = 5.0


class TimeLimits(NamedTuple):
    """Celery's time limits for one job. To a pool, None means the worker's own."""

    hard: float | None
    soft: float | None
    apply: bool


def celery_limits(request: Request, worker: Any) -> TimeLimits:
    """The limits to give the pool.

    A policy's timeout takes the place of Celery's, wherever those were set.
    """
    task = request.task
    hard, soft = request.time_limits
    hard = hard or task.time_limit or worker.time_limit
    soft = soft or task.soft_time_limit or worker.soft_time_limit
    if (hard or soft) and task.follows_policy and ledger().controls.effective(task.code_policy).timeout:
        return TimeLimits(worker.time_limit and _NEVER, worker.soft_time_limit and _NEVER, apply=False)
    return TimeLimits(hard, soft, apply=bool(hard or soft))


def can_stop_bodies(pool: BasePool) -> bool:
    return getattr(pool.terminate_job, "__func__", None) is not BasePool.terminate_job


def is_stopping() -> bool:
    return state.should_stop is not None or state.should_terminate is not None


def child_of(request: Request) -> Any:
    """The prefork child to which the pool has written the request, if any."""
    pool_job = request._apply_result and request._apply_result()
    return pool_job and pool_job._write_to


def was_flushed(request: Request) -> bool:
    """Whether the prefork pool has dropped the request before writing it to a child, or to one that died."""
    pool_job = request._apply_result and request._apply_result()
    return not (pool_job and pool_job._write_to and pool_job._job in pool_job._cache)


def read(request: Request, error: BaseException) -> Interruption:
    """What the pool's error says of the attempt."""
    if isinstance(error, TimeLimitExceeded):
        return Interruption(Cause.TIMEOUT, f"timed out at Celery's hard limit of {error.args[0]} s")
    # A service manager signals the children along with the parent.
    if is_stopping() or request._already_cancelled or isinstance(error, Terminated):
        return SHUTDOWN
    # Only the pool's own error is sure to quote nothing of the job.
    cause = repr(error) if isinstance(error, WorkerLostError) else type(error).__name__
    return Interruption(Cause.CRASH, f"its process died: {error_text.shown(cause, 300)}")


def dying_child(request: Request, error: BaseException) -> int | None:
    """The id of the prefork child that ran the request, if the pool's error means that it dies."""
    return request.worker_pid if isinstance(error, WorkerLostError | Terminated | TimeLimitExceeded) else None


def rescue(job: Job, interruption: Interruption, kill_reports: str | None, child: int | None) -> None:
    """Make the job due again, once the prefork child that ran it and that child's subprocesses have gone."""
    if kill_reports and child:
        interruption = hard_kill.kill_report(kill_reports, child) or interruption
        if interruption.cause is Cause.TIMEOUT:
            _wait_for_exit(child)
    # The dead child's transaction may keep the row locked for a moment. After that the rescuer finds the job.
    for _ in range(5):
        if ledger().jobs.rescue(job.id, job.token, interruption):
            break
        time.sleep(0.05)
    logger.warning(
        "Task %s[%s] was cut short: %s", job.labels.task_name, job.labels.task_id, interruption.why
    )


def _wait_for_exit(pid: int) -> None:
    """Wait a short while for the process to end.

    Celery reports a hard limit before it kills the child, and attempts must not overlap.
    """
    give_up = time.monotonic() + _DYING_TAKES
    with suppress(OSError):
        while time.monotonic() < give_up:
            os.kill(pid, 0)
            time.sleep(0.01)
