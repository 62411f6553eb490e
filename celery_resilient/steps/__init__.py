"""Durable steps: parts of a job that are done once, however often the job runs."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import partial
from typing import Any, TypedDict, TypeVar, Unpack, overload

from celery import Signature

from celery_resilient.core.durations import Duration
from celery_resilient.policy import Policy
from celery_resilient.steps import calling
from celery_resilient.steps.calling import call_now, call_on_loop, find_caller, to_await

T = TypeVar("T")

Async = Callable[[], Awaitable[T]]
Later = Coroutine[Any, Any, T]


class RunOptions(TypedDict, total=False):
    policy: Policy | str | None
    """The task's own unless given."""
    atomic: bool
    """Commit the checkpoint together with the step's own writes."""


class PollOptions(TypedDict, total=False):
    interval: Duration
    """60 seconds unless given."""
    max_attempts: int
    """100 unless it or `timeout` is given."""
    timeout: Duration | None
    """How long to keep asking. The last call is made when it ends."""


class Steps:
    """The type of `step`. It works in any `ResilientTask`, and in the functions that one calls.

    Each method takes an optional key first. Without one, the key comes from the source of the call.
    Each has a form to await in an `async def` body, such as `arun`.
    """

    @overload
    def run(self, fn: Async[T], /, **options: Unpack[RunOptions]) -> T: ...
    @overload
    def run(self, fn: Callable[[], T], /, **options: Unpack[RunOptions]) -> T: ...
    @overload
    def run(self, key: str, fn: Async[T], /, **options: Unpack[RunOptions]) -> T: ...
    @overload
    def run(self, key: str, fn: Callable[[], T], /, **options: Unpack[RunOptions]) -> T: ...
    def run(self, *given: Any, **options: Unpack[RunOptions]) -> Any:
        """Call `fn` until it has succeeded once, save its value as JSON, and return that on every run.

        Raises `StepFailed` if it fails for good.
        """
        return calling.run(find_caller("run"), call_now, given, **options)

    @overload
    def arun(self, fn: Async[T], /, **options: Unpack[RunOptions]) -> Later[T]: ...
    @overload
    def arun(self, fn: Callable[[], T], /, **options: Unpack[RunOptions]) -> Later[T]: ...
    @overload
    def arun(self, key: str, fn: Async[T], /, **options: Unpack[RunOptions]) -> Later[T]: ...
    @overload
    def arun(self, key: str, fn: Callable[[], T], /, **options: Unpack[RunOptions]) -> Later[T]: ...
    def arun(self, *given: Any, **options: Unpack[RunOptions]) -> Later[Any]:
        return to_await(partial(calling.run, find_caller(), call_on_loop, given, **options), given)

    @overload
    def delay(self, duration: Duration, /) -> None: ...
    @overload
    def delay(self, key: str, duration: Duration, /) -> None: ...
    def delay(self, *given: Any) -> None:
        """Sleep in the ledger, holding no worker."""
        calling.delay(find_caller("delay"), given)

    @overload
    def adelay(self, duration: Duration, /) -> Later[None]: ...
    @overload
    def adelay(self, key: str, duration: Duration, /) -> Later[None]: ...
    def adelay(self, *given: Any) -> Later[None]:
        return to_await(partial(calling.delay, find_caller(), given), given)

    @overload
    def poll(self, predicate: Async[T], /, **options: Unpack[PollOptions]) -> T: ...
    @overload
    def poll(self, predicate: Callable[[], T], /, **options: Unpack[PollOptions]) -> T: ...
    @overload
    def poll(self, key: str, predicate: Async[T], /, **options: Unpack[PollOptions]) -> T: ...
    @overload
    def poll(self, key: str, predicate: Callable[[], T], /, **options: Unpack[PollOptions]) -> T: ...
    def poll(self, *given: Any, **options: Unpack[PollOptions]) -> Any:
        """Call `predicate` every `interval` until it returns a true value, and save and return that.

        Raises `StepFailed` after `max_attempts` calls or `timeout`, or at once on an error that is not
        transient.
        """
        return calling.poll(find_caller("poll"), call_now, given, **options)

    @overload
    def apoll(self, predicate: Async[T], /, **options: Unpack[PollOptions]) -> Later[T]: ...
    @overload
    def apoll(self, predicate: Callable[[], T], /, **options: Unpack[PollOptions]) -> Later[T]: ...
    @overload
    def apoll(self, key: str, predicate: Async[T], /, **options: Unpack[PollOptions]) -> Later[T]: ...
    @overload
    def apoll(self, key: str, predicate: Callable[[], T], /, **options: Unpack[PollOptions]) -> Later[T]: ...
    def apoll(self, *given: Any, **options: Unpack[PollOptions]) -> Later[Any]:
        return to_await(partial(calling.poll, find_caller(), call_on_loop, given, **options), given)

    @overload
    def wait_for(self, name: str, /, *, timeout: Duration | None = None) -> Any: ...
    @overload
    def wait_for(self, key: str, name: str, /, *, timeout: Duration | None = None) -> Any: ...
    def wait_for(self, *given: Any, timeout: Duration | None = None) -> Any:
        """Wait in the ledger for the signal `name`, holding no worker, and return its value.

        Without a key, the key is the name. Raises `StepFailed` after `timeout`.
        """
        return calling.wait_for(find_caller("wait_for"), given, timeout)

    @overload
    def await_for(self, name: str, /, *, timeout: Duration | None = None) -> Later[Any]: ...
    @overload
    def await_for(self, key: str, name: str, /, *, timeout: Duration | None = None) -> Later[Any]: ...
    def await_for(self, *given: Any, timeout: Duration | None = None) -> Later[Any]:
        return to_await(partial(calling.wait_for, find_caller(), given, timeout), given)

    @overload
    def call(self, signature: Signature, /) -> Any: ...
    @overload
    def call(self, key: str, signature: Signature, /) -> Any: ...
    def call(self, *given: Any) -> Any:
        """Run a tracked task as a child job, once, and return its result. Raises `StepFailed` if it dies."""
        return calling.call_child(find_caller("call"), given)

    @overload
    def acall(self, signature: Signature, /) -> Later[Any]: ...
    @overload
    def acall(self, key: str, signature: Signature, /) -> Later[Any]: ...
    def acall(self, *given: Any) -> Later[Any]:
        return to_await(partial(calling.call_child, find_caller(), given), given)

    @overload
    def map(
        self,
        signatures: Iterable[Signature],
        /,
        *,
        concurrency: int | None = None,
        return_errors: bool = False,
    ) -> list[Any]: ...
    @overload
    def map(
        self,
        key: str,
        signatures: Iterable[Signature],
        /,
        *,
        concurrency: int | None = None,
        return_errors: bool = False,
    ) -> list[Any]: ...
    def map(self, *given: Any, concurrency: int | None = None, return_errors: bool = False) -> list[Any]:
        """Run tracked tasks as child jobs, each once, and return their results in order.

        When one dies no more start, and it raises `StepFailed` once the others have ended. With
        `return_errors` all of them run, and a `StepFailed` takes the place of each dead one's result.
        """
        return calling.map_children(find_caller("map"), given, concurrency, return_errors)

    @overload
    def amap(
        self,
        signatures: Iterable[Signature],
        /,
        *,
        concurrency: int | None = None,
        return_errors: bool = False,
    ) -> Later[list[Any]]: ...
    @overload
    def amap(
        self,
        key: str,
        signatures: Iterable[Signature],
        /,
        *,
        concurrency: int | None = None,
        return_errors: bool = False,
    ) -> Later[list[Any]]: ...
    def amap(
        self, *given: Any, concurrency: int | None = None, return_errors: bool = False
    ) -> Later[list[Any]]:
        return to_await(
            partial(calling.map_children, find_caller(), given, concurrency, return_errors), given
        )


step = Steps()
