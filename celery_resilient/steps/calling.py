"""From what a user passes to `step`, in a plain or an async body, to the step itself."""

import asyncio
import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from asgiref.sync import async_to_sync, sync_to_async

from celery_resilient.core.durations import Duration, seconds
from celery_resilient.errors import StepError
from celery_resilient.execution import coroutines
from celery_resilient.execution.context import current
from celery_resilient.policy import LARGEST_COUNT, Policy
from celery_resilient.steps.entering import NO_KEY, in_a_step, reaching
from celery_resilient.steps.sites import Caller

T = TypeVar("T")

_Calling = Callable[[Callable[[], Any]], Any]


def run(
    caller: Caller,
    call: _Calling,
    given: tuple[Any, ...],
    policy: Policy | str | None = None,
    atomic: bool = False,
) -> Any:
    key, function = _split_callable(given)
    with reaching("run", key, caller, atomic=atomic) as at:
        return at.call(partial(call, function), policy, atomic=atomic)


def delay(caller: Caller, given: tuple[Any, ...]) -> None:
    key, duration = _split(given)
    with reaching("delay", key, caller) as at:
        at.sleep(_checked(at.key, duration, "duration"))


def poll(
    caller: Caller, call: _Calling, given: tuple[Any, ...], interval: Duration = 60, max_attempts: int = 100
) -> Any:
    key, predicate = _split_callable(given)
    with reaching("poll", key, caller) as at:
        if type(max_attempts) is not int or not 1 <= max_attempts <= LARGEST_COUNT:
            raise StepError(
                f"step {at.key!r}: max_attempts must be 1 to {LARGEST_COUNT:,}, not {max_attempts!r}"
            )
        return at.poll(partial(call, predicate), _checked(at.key, interval, "interval"), max_attempts)


def find_caller(blocking: str = "") -> Caller:
    if blocking and coroutines.loop_is_running():
        raise StepError(f"step.{blocking}() would block the event loop: use `await step.a{blocking}(...)`")
    return Caller.of(sys._getframe(2))


def _split(given: tuple[Any, ...]) -> tuple[str | None, Any]:
    if len(given) == 1:
        return None, given[0]
    if len(given) == 2 and isinstance(given[0], str) and given[0]:
        return given[0], given[1]
    raise StepError(
        f"step {_key_in(given)!r} takes an optional key, which is text, and then one function or duration. "
        "To pass arguments, write `lambda: function(...)`"
    )


def _key_in(given: tuple[Any, ...]) -> str:
    return given[0] if given and isinstance(given[0], str) and given[0] else NO_KEY


def _split_callable(given: tuple[Any, ...]) -> tuple[str | None, Callable[[], Any]]:
    key, function = _split(given)
    if not callable(function):
        raise StepError(f"step {key or NO_KEY!r} needs a function, not its result: write `lambda: ...`")
    return key, function


def _checked(key: str, duration: object, name: str) -> float:
    try:
        return seconds(duration, name)
    except ValueError as error:
        raise StepError(f"step {key!r}: {error}") from None


def call_now(function: Callable[[], Any]) -> Any:
    value = function()
    if not inspect.isawaitable(value):
        return value
    job = current.get()
    # The ORM must come back to this thread to share an atomic step's transaction.
    return _on_loop(value) if job and job.open_transactions() else coroutines.resolved(value)


def call_on_loop(function: Callable[[], Any]) -> Any:
    value = function()
    return _on_loop(value) if inspect.isawaitable(value) else value


def _on_loop(awaitable: Awaitable[T]) -> T:
    return async_to_sync(coroutines.cancellable)(awaitable)


def to_await(blocking: Callable[[], T], given: tuple[Any, ...]) -> Coroutine[Any, Any, T]:
    """The step as a coroutine, of which the run keeps track so that a forgotten `await` is an error."""
    coroutine = _in_turn(blocking)
    if job := current.get():
        job.attempt.awaitables[coroutine] = _key_in(given)
    return coroutine


async def _in_turn(blocking: Callable[[], T]) -> T:
    """A job's steps go one at a time, so that one that waits never cuts another short."""
    job = current.get()
    if job is None or in_a_step():
        return await sync_to_async(blocking)()  # It raises the error that fits.
    if job.attempt.step_lock is None:
        job.attempt.step_lock = asyncio.Lock()
    async with job.attempt.step_lock:
        return await sync_to_async(blocking)()
