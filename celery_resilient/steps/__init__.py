"""Durable steps: parts of a job that are done once, however often the job runs."""

import asyncio
import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar, overload

from asgiref.sync import async_to_sync, sync_to_async

from celery_resilient import coroutines
from celery_resilient.durations import Duration, seconds
from celery_resilient.errors import StepError
from celery_resilient.policy import Policy
from celery_resilient.run import current, current_step
from celery_resilient.steps.engine import reaching
from celery_resilient.steps.sites import Caller

T = TypeVar("T")

Work = Callable[[], Awaitable[T]] | Callable[[], T]
Later = Coroutine[Any, Any, T]


class Steps:
    """The type of `step`. It works in any `ResilientTask`, and in the functions that one calls.

    Each method takes an optional key first. Without one, the key comes from the source of the call.
    `arun`, `adelay` and `apoll` are the forms to await in an `async def` body.
    """

    @overload
    def run(self, fn: Work[T], /, *, policy: Policy | str | None = None, atomic: bool = False) -> T: ...
    @overload
    def run(
        self, key: str, fn: Work[T], /, *, policy: Policy | str | None = None, atomic: bool = False
    ) -> T: ...
    def run(self, *given: Any, policy: Policy | str | None = None, atomic: bool = False) -> Any:
        """Call `fn` until it has succeeded once, save its value as JSON, and return that on every run.

        Raises `StepFailed` if it fails for good under `policy`, which is the task's unless given. With
        `atomic`, the checkpoint commits together with the step's own writes.
        """
        return _run(_caller("run"), _call_now, given, policy, atomic)

    @overload
    def arun(
        self, fn: Work[T], /, *, policy: Policy | str | None = None, atomic: bool = False
    ) -> Later[T]: ...
    @overload
    def arun(
        self, key: str, fn: Work[T], /, *, policy: Policy | str | None = None, atomic: bool = False
    ) -> Later[T]: ...
    def arun(self, *given: Any, policy: Policy | str | None = None, atomic: bool = False) -> Later[Any]:
        return _in_turn(partial(_run, _caller(), _call_on_loop, given, policy, atomic))

    @overload
    def delay(self, duration: Duration, /) -> None: ...
    @overload
    def delay(self, key: str, duration: Duration, /) -> None: ...
    def delay(self, *given: Any) -> None:
        """Sleep in the ledger, holding no worker."""
        _delay(_caller("delay"), given)

    @overload
    def adelay(self, duration: Duration, /) -> Later[None]: ...
    @overload
    def adelay(self, key: str, duration: Duration, /) -> Later[None]: ...
    def adelay(self, *given: Any) -> Later[None]:
        return _in_turn(partial(_delay, _caller(), given))

    @overload
    def poll(self, predicate: Work[T], /, *, interval: Duration = 60, max_attempts: int = 100) -> T: ...
    @overload
    def poll(
        self, key: str, predicate: Work[T], /, *, interval: Duration = 60, max_attempts: int = 100
    ) -> T: ...
    def poll(self, *given: Any, interval: Duration = 60, max_attempts: int = 100) -> Any:
        """Call `predicate` every `interval` until it returns a true value, and save and return that.

        Raises `StepFailed` after `max_attempts` calls, or at once on an error that is not transient.
        """
        return _poll(_caller("poll"), _call_now, given, interval, max_attempts)

    @overload
    def apoll(
        self, predicate: Work[T], /, *, interval: Duration = 60, max_attempts: int = 100
    ) -> Later[T]: ...
    @overload
    def apoll(
        self, key: str, predicate: Work[T], /, *, interval: Duration = 60, max_attempts: int = 100
    ) -> Later[T]: ...
    def apoll(self, *given: Any, interval: Duration = 60, max_attempts: int = 100) -> Later[Any]:
        return _in_turn(partial(_poll, _caller(), _call_on_loop, given, interval, max_attempts))


step = Steps()

_Calling = Callable[[Callable[[], Any]], Any]


def _run(
    caller: Caller, call: _Calling, given: tuple[Any, ...], policy: Policy | str | None, atomic: bool
) -> Any:
    key, function = _split_callable(given)
    with reaching("run", key, caller, atomic=atomic) as at:
        return at.call(partial(call, function), policy, atomic=atomic)


def _delay(caller: Caller, given: tuple[Any, ...]) -> None:
    key, duration = _split(given)
    with reaching("delay", key, caller) as at:
        at.sleep(_checked(at.key, duration, "duration"))


def _poll(
    caller: Caller, call: _Calling, given: tuple[Any, ...], interval: Duration, max_attempts: int
) -> Any:
    key, predicate = _split_callable(given)
    with reaching("poll", key, caller) as at:
        if not isinstance(max_attempts, int) or max_attempts < 1:
            raise StepError(f"step {at.key!r}: max_attempts must be 1 or more, not {max_attempts!r}")
        return at.poll(partial(call, predicate), _checked(at.key, interval, "interval"), max_attempts)


def _caller(blocking: str = "") -> Caller:
    if blocking and coroutines.loop_is_running():
        raise StepError(f"step.{blocking}() would block the event loop: use `await step.a{blocking}(...)`")
    return Caller.of(sys._getframe(2))


def _split(given: tuple[Any, ...]) -> tuple[str | None, Any]:
    if len(given) == 1:
        return None, given[0]
    if len(given) == 2 and isinstance(given[0], str) and given[0]:
        return given[0], given[1]
    raise StepError("a step takes an optional key, which is text, and then one function or duration")


def _split_callable(given: tuple[Any, ...]) -> tuple[str | None, Callable[[], Any]]:
    key, function = _split(given)
    if not callable(function):
        raise StepError(f"step {key or '(no key)'!r} needs a function, not its result: write `lambda: ...`")
    return key, function


def _checked(key: str, duration: object, name: str) -> float:
    try:
        return seconds(duration, name)
    except ValueError as error:
        raise StepError(f"step {key!r}: {error}") from None


def _call_now(function: Callable[[], Any]) -> Any:
    value = function()
    if not inspect.isawaitable(value):
        return value
    run = current.get()
    # The ORM must come back to this thread to share an atomic step's transaction.
    return _on_loop(value) if run and run.open_transactions() else coroutines.resolved(value)


def _call_on_loop(function: Callable[[], Any]) -> Any:
    value = function()
    return _on_loop(value) if inspect.isawaitable(value) else value


def _on_loop(awaitable: Awaitable[T]) -> T:
    return async_to_sync(coroutines.cancellable)(awaitable)


async def _in_turn(blocking: Callable[[], T]) -> T:
    """A job's steps go one at a time, so that one that waits never cuts another short."""
    run = current.get()
    if run is None or current_step.get():
        return await sync_to_async(blocking)()  # It raises the error that fits.
    if run.turn.step_lock is None:
        run.turn.step_lock = asyncio.Lock()
    async with run.turn.step_lock:
        return await sync_to_async(blocking)()
