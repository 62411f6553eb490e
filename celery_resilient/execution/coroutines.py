"""Running `async def` bodies and steps from Celery's synchronous tracer."""

import asyncio
import contextvars
import inspect
from collections.abc import Awaitable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from asgiref.sync import AsyncToSync, SyncToAsync, ThreadSensitiveContext, async_to_sync
from django.db import connections

from celery_resilient.execution import groups, timeouts
from celery_resilient.execution.greenlets import GreenletExecutor

T = TypeVar("T")


def resolved(value: Any) -> Any:
    """The value itself or, if it is awaitable, what it gives. Its ORM calls use this thread's connections."""
    return groups.call(lambda: _run(value)) if inspect.isawaitable(value) else value


def _run(awaitable: Awaitable[T]) -> T:
    if loop_is_running():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(contextvars.copy_context().run, _run_and_close, awaitable).result()
    if SyncToAsync.thread_sensitive_context.get(None) or getattr(AsyncToSync.executors, "current", None):
        # Async code called this thread, and a loop here would wait for the thread that it blocks.
        return async_to_sync(cancellable)(awaitable)
    if timeouts.is_green():
        greenlet = GreenletExecutor()
        main = _main(awaitable, greenlet)
        return greenlet.serve(partial(contextvars.copy_context().run, asyncio.run, main))
    # In this very thread, so that `current_task` and the project's thread-locals still hold.
    with _thread_with_these_connections() as thread:
        return asyncio.run(_main(awaitable, thread))


def _run_and_close(awaitable: Awaitable[T]) -> T:
    try:
        return _run(awaitable)
    finally:
        connections.close_all()


def loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


async def cancellable(awaitable: Awaitable[T]) -> T:
    """Await it in such a way that the current time limit cancels it."""
    limit, task, loop = timeouts.current.get(), asyncio.current_task(), asyncio.get_running_loop()
    if limit is None or task is None:
        return await awaitable
    limit.cancel = lambda: loop.is_closed() or loop.call_soon_threadsafe(task.cancel)
    try:
        return await awaitable
    finally:
        limit.cancel = None


async def _main(awaitable: Awaitable[T], executor: Executor) -> T:
    """Await it, while `sync_to_async`, and so the ORM, runs its calls in the executor."""
    context = ThreadSensitiveContext()
    SyncToAsync.context_to_thread_executor[context] = executor
    SyncToAsync.thread_sensitive_context.set(context)
    try:
        return await cancellable(awaitable)
    finally:
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()  # As `asyncio.run` is about to, but before one can start another step.
        # A call whose task was cancelled may still be running, and may need the loop to finish.
        await asyncio.get_running_loop().run_in_executor(executor, int)


@contextmanager
def _thread_with_these_connections() -> Iterator[Executor]:
    """A thread that uses this one's connections, with their transactions and their session state."""
    lent = list(connections.all())
    thread = ThreadPoolExecutor(1, initializer=_adopt, initargs=(lent,))
    for connection in lent:
        connection.inc_thread_sharing()
    try:
        with thread:
            yield thread
    finally:
        for connection in lent:
            connection.dec_thread_sharing()


def _adopt(lent: list[Any]) -> None:
    for connection in lent:
        connections[connection.alias] = connection
