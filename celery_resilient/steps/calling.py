"""From what a user passes to `step`, in a plain or an async body, to the step itself."""

import asyncio
import inspect
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from asgiref.sync import async_to_sync, sync_to_async

from celery_resilient.core.durations import Duration, seconds
from celery_resilient.core.workflows import signal_name
from celery_resilient.errors import Cancelled, StepError
from celery_resilient.execution import coroutines
from celery_resilient.execution.context import JobContext, current
from celery_resilient.policy import LARGEST_COUNT, Policy
from celery_resilient.steps import children, receiving
from celery_resilient.steps.engine import PollRules
from celery_resilient.steps.entering import NO_KEY, in_a_step, reaching, unused_key
from celery_resilient.steps.sites import Caller

T = TypeVar("T")

_Calling = Callable[[Callable[[], Any]], Any]

_POLLS = 100
_FUNCTION = "one function or duration. To pass arguments, write `lambda: function(...)`"
_PASSES_TO_CANCEL = 20
"""Passes of the event loop between a failed step and the next. A `TaskGroup` needs about two for each level
to cancel the steps that wait, and one that had started would be cut short and saved as failed."""

_locks: WeakKeyDictionary[JobContext, AbstractContextManager[object]] = WeakKeyDictionary()


def run(
    caller: Caller,
    call: _Calling,
    given: tuple[Any, ...],
    policy: Policy | str | None = None,
    atomic: bool = False,
) -> Any:
    key, function = _split_callable(given)
    with _one_at_a_time(), reaching("run", key, caller, atomic=atomic) as at:
        return at.call(partial(call, function), policy, atomic=atomic)


def delay(caller: Caller, given: tuple[Any, ...]) -> None:
    key, duration = _split(given)
    with _one_at_a_time(), reaching("delay", key, caller) as at:
        at.sleep(_checked(at.key, duration, "duration"))


def poll(
    caller: Caller,
    call: _Calling,
    given: tuple[Any, ...],
    interval: Duration = 60,
    max_attempts: int | None = None,
    timeout: Duration | None = None,
) -> Any:
    key, predicate = _split_callable(given)
    with _one_at_a_time(), reaching("poll", key, caller) as at:
        most = _count(at.key, max_attempts, "max_attempts") or (_POLLS if timeout is None else LARGEST_COUNT)
        rules = PollRules(_checked(at.key, interval, "interval"), most, _timeout(at.key, timeout))
        return at.poll(partial(call, predicate), rules)


def wait_for(caller: Caller, given: tuple[Any, ...], timeout: Duration | None) -> Any:
    key, name = _split(given, "the signal's name. Pass a timeout as `timeout=`")
    try:
        name = signal_name(name)
    except ValueError as error:
        raise StepError(f"step {key or NO_KEY!r}: {error}. Pass a timeout as `timeout=`") from None
    with _one_at_a_time(), reaching("wait_for", key or unused_key(name), caller) as at:
        return receiving.wait_for(at, name, _timeout(at.key, timeout))


def call_child(caller: Caller, given: tuple[Any, ...]) -> Any:
    key, signature = _split(given, "one signature, such as `task.s(...)`")
    with _one_at_a_time(), reaching("call", key, caller) as at:
        return children.run(at, [signature], None, False)[0]


def map_children(
    caller: Caller, given: tuple[Any, ...], concurrency: int | None, return_errors: bool
) -> list[Any]:
    key, signatures = _split(given, "a list of signatures, such as `[task.s(x) for x in items]`")
    with _one_at_a_time(), reaching("map", key, caller) as at:
        return children.run(at, signatures, _count(at.key, concurrency, "concurrency"), bool(return_errors))


def find_caller(blocking: str = "") -> Caller:
    if blocking and coroutines.loop_is_running():
        raise StepError(f"step.{blocking}() would block the event loop: use `await step.a{blocking}(...)`")
    return Caller.of(sys._getframe(2))


def _split(given: tuple[Any, ...], wanted: str = _FUNCTION) -> tuple[str | None, Any]:
    if len(given) == 1:
        return None, given[0]
    if len(given) == 2 and isinstance(given[0], str) and given[0]:
        return given[0], given[1]
    raise StepError(f"step {_key_in(given)!r} takes an optional key, which is text, and then {wanted}")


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


def _timeout(key: str, timeout: object) -> float | None:
    return None if timeout is None else _checked(key, timeout, "timeout")


def _count(key: str, count: int | None, name: str) -> int | None:
    if count is not None and (type(count) is not int or not 1 <= count <= LARGEST_COUNT):
        raise StepError(f"step {key!r}: {name} must be 1 to {LARGEST_COUNT:,}, not {count!r}")
    return count


def call_now(function: Callable[[], Any]) -> Any:
    return coroutines.resolved(function())


def call_on_loop(function: Callable[[], Any]) -> Any:
    value = function()
    return async_to_sync(coroutines.cancellable)(value) if inspect.isawaitable(value) else value


def _one_at_a_time() -> AbstractContextManager[object]:
    """Make the steps of a job's threads take turns. One that waits would discard the value of another."""
    job = current.get()
    return nullcontext() if job is None or in_a_step() else _locks.setdefault(job, threading.Lock())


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
    lock, passes = job.attempt.step_lock, 0
    await lock.acquire()
    try:
        return await sync_to_async(blocking)()
    except (Exception, Cancelled):
        passes = _PASSES_TO_CANCEL
        raise
    finally:
        _release_after(passes, lock)


def _release_after(passes: int, lock: asyncio.Lock) -> None:
    if passes:
        asyncio.get_running_loop().call_soon(_release_after, passes - 1, lock)
    else:
        lock.release()
