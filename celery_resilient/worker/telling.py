"""Watching the tracer tell the result backend, so that its own troubles are never taken for the job's.

Celery answers any error around a body with FAILURE and errbacks. The wrappers here are set on the
backend instance, and do nothing outside a tracked job's run.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from celery_resilient import publishing
from celery_resilient.core.records import State
from celery_resilient.core.text import capped, storable
from celery_resilient.execution import describe
from celery_resilient.run import current
from celery_resilient.worker import chords
from celery_resilient.worker.job_run import JobRun

logger = logging.getLogger("celery_resilient")

Method = Callable[..., Any]


class LeaveTracer(BaseException):
    """The ledger has dealt with an error, and the tracer must do nothing more about it."""


def watch(backend: Any) -> None:
    if "mark_as_done" not in vars(backend):
        for name, wrapper in _WRAPPERS.items():
            setattr(backend, name, partial(_within_run, wrapper, getattr(backend, name)))


def _within_run(wrapper: Method, method: Method, *args: Any, **kwargs: Any) -> Any:
    run = current.get()
    return wrapper(run, method, *args, **kwargs) if isinstance(run, JobRun) else method(*args, **kwargs)


def _mark_as_done(run: JobRun, method: Method, task_id: str, *args: Any, **kwargs: Any) -> None:
    method(task_id, *args, **kwargs)
    if run.ending and _is_own(run, task_id):
        _told(run)


def _mark_as_retry(run: JobRun, method: Method, task_id: str, error: Any, *args: Any, **kwargs: Any) -> None:
    if not (run.entry_made and _is_own(run, task_id)):
        method(task_id, error, *args, **kwargs)
        return
    try:
        method(task_id, *_fit_to_store(error, *args), **kwargs)
    except Exception as trouble:
        logger.warning("The result backend did not take RETRY for %s: %s", task_id, run.shown(repr(trouble)))


def _mark_as_failure(
    run: JobRun, method: Method, task_id: str, error: Any, *args: Any, **kwargs: Any
) -> None:
    if not (_is_own(run, task_id) and "call_errbacks" in kwargs):  # Only the tracer passes that.
        method(task_id, error, *args, **kwargs)
        return
    if run.told or run.ending not in (State.DEAD, State.FAILED):
        if not run.fail_outside_body(error):
            logger.warning(
                "%s[%s] met an error outside its body: %s", run.task.name, task_id, run.shown(repr(error))
            )
            raise LeaveTracer
        run.descend()
    try:
        method(task_id, *_fit_to_store(error, *args), **kwargs)
    except Exception as trouble:
        logger.warning("The failure of %s could not be told: %s", task_id, run.shown(repr(trouble)))
        run.fail_outside_body(trouble)
        if not run.ending:
            raise LeaveTracer from None
    _told(run)


def _told(run: JobRun) -> None:
    run.told = True
    publishing.lineage.set(None)


def _is_own(run: JobRun, task_id: str) -> bool:
    return bool(task_id == run.message.headers.get("id"))


def _fit_to_store(error: BaseException, traceback: str | None = None) -> tuple[BaseException, str | None]:
    """The error itself, unless a backend would choke on its text. Then one that has its name."""
    text = describe.message_of(error)
    safe = storable(capped(text, describe.LONGEST_TRACEBACK))
    if safe != text or text is describe.UNPRINTABLE:
        error = type(type(error).__name__, (Exception,), {"__module__": type(error).__module__})(safe)
    return error, traceback and storable(capped(traceback, describe.LONGEST_TRACEBACK))


_WRAPPERS: dict[str, Method] = {
    "mark_as_done": _mark_as_done,
    "mark_as_retry": _mark_as_retry,
    "mark_as_failure": _mark_as_failure,
    "on_chord_part_return": chords.count_once,
    "apply_chord": chords.start_once,
}
