"""Finding the exceptions that steer a job inside an exception group, as `asyncio.TaskGroup` raises."""

import asyncio
from collections.abc import Callable, Iterator
from typing import TypeVar

from celery.exceptions import Ignore, MaxRetriesExceededError, Reject, Retry, SoftTimeLimitExceeded

from celery_resilient.errors import StepError, StepFailed, TimedOut

T = TypeVar("T")

_BY_PRECEDENCE = (
    SoftTimeLimitExceeded,
    TimedOut,
    StepError,
    StepFailed,
    MaxRetriesExceededError,
    Retry,
    Reject,
)


def call(function: Callable[[], T]) -> T:
    """Call the function. If it raises a group with control flow in it, raise that member instead."""
    try:
        return function()
    except BaseExceptionGroup as group:
        members = list(_members(group))
        if (chosen := _control_flow(members)) is None:
            raise
    for other in members:
        if other is not chosen and isinstance(other, Exception):
            chosen.add_note(f"Raised in one group with {other!r}")
    raise chosen  # Outside the handler, so that it keeps its own context.


def _control_flow(members: list[BaseException]) -> BaseException | None:
    members = [each for each in members if not isinstance(each, asyncio.CancelledError)]
    candidates = [
        *(each for each in members if isinstance(each, SystemExit | KeyboardInterrupt)),
        *(each for each in members if not isinstance(each, Exception)),
        *(each for kind in _BY_PRECEDENCE for each in members if isinstance(each, kind)),
    ]
    # `Ignore` ends a job with no letter, so it must not hide another member's error.
    if all(isinstance(each, Ignore) for each in members):
        candidates += members
    return next(iter(candidates), None)


def _members(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _members(member)
    else:
        yield error
