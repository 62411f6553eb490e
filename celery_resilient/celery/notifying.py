"""Wrappers on the result backend, so that an error in notifying it is never taken for the job's failure.

Celery answers any error around a body with FAILURE and errbacks. The wrappers here are set on the
backend instance, and do nothing outside a claimed job.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from celery_resilient.celery import chords
from celery_resilient.core.states import State
from celery_resilient.core.text import capped, storable
from celery_resilient.execution import error_text
from celery_resilient.execution.claimed import ClaimedContext
from celery_resilient.execution.context import current

logger = logging.getLogger("celery_resilient")

Method = Callable[..., Any]


class LeaveTracer(BaseException):
    """The ledger has dealt with an error, and the tracer must do nothing more about it."""


def watch(backend: Any) -> None:
    """Wrap the backend's methods that the tracer calls, once for each backend instance."""
    if "mark_as_done" not in vars(backend):
        for name, wrapper in _WRAPPERS.items():
            setattr(backend, name, partial(_within_job, wrapper, getattr(backend, name)))


def _within_job(wrapper: Method, method: Method, *args: Any, **kwargs: Any) -> Any:
    context = current.get()
    return (
        wrapper(context, method, *args, **kwargs)
        if isinstance(context, ClaimedContext)
        else method(*args, **kwargs)
    )


def _mark_as_done(context: ClaimedContext, method: Method, task_id: str, *args: Any, **kwargs: Any) -> None:
    method(task_id, *args, **kwargs)
    if context.attempt.ending and _is_own(context, task_id):
        _mark_notified(context)


def _mark_as_retry(
    context: ClaimedContext, method: Method, task_id: str, error: Any, *args: Any, **kwargs: Any
) -> None:
    if not (context.attempt.stopped and _is_own(context, task_id)):
        method(task_id, error, *args, **kwargs)
        return
    try:
        method(task_id, *_fit_to_store(error, *args), **kwargs)
    except Exception as trouble:
        logger.warning(
            "The result backend did not take RETRY for %s: %s", task_id, context.error_line(trouble)
        )


def _mark_as_failure(
    context: ClaimedContext, method: Method, task_id: str, error: Any, *args: Any, **kwargs: Any
) -> None:
    if not (_is_own(context, task_id) and "call_errbacks" in kwargs):  # Only the tracer passes that.
        method(task_id, error, *args, **kwargs)
        return
    if context.attempt.notified or context.attempt.ending not in (State.DEAD, State.FAILED):
        if not context.fail_outside_body(error):
            logger.warning(
                "%s[%s] met an error outside its body: %s",
                context.task.name,
                task_id,
                context.error_line(error),
            )
            raise LeaveTracer
        context.begin_successors()
    try:
        method(task_id, *_fit_to_store(error, *args), **kwargs)
    except Exception as trouble:
        logger.warning("The failure of %s could not be stored: %s", task_id, context.error_line(trouble))
        context.fail_outside_body(trouble)
        if not context.attempt.ending:
            raise LeaveTracer from None
    _mark_notified(context)


def _mark_notified(context: ClaimedContext) -> None:
    context.attempt.notified = True
    context.successor_ids = None


def _is_own(context: ClaimedContext, task_id: str) -> bool:
    return bool(task_id == context.message.headers.get("id"))


def _fit_to_store(error: BaseException, traceback: str | None = None) -> tuple[BaseException, str | None]:
    """The error itself, unless a backend would choke on its text. Then one that has its name."""
    text = error_text.message_of(error)
    safe = storable(capped(text, error_text.LONGEST_TRACEBACK))
    if safe != text or text is error_text.UNPRINTABLE:
        error = type(type(error).__name__, (Exception,), {"__module__": type(error).__module__})(safe)
    return error, traceback and storable(capped(traceback, error_text.LONGEST_TRACEBACK))


_WRAPPERS: dict[str, Method] = {
    "mark_as_done": _mark_as_done,
    "mark_as_retry": _mark_as_retry,
    "mark_as_failure": _mark_as_failure,
    "on_chord_part_return": chords.count_once,
    "apply_chord": chords.start_once,
    "chord_error_from_stack": chords.fail_outer_chord_too,
}
