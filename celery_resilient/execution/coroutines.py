"""Running `async def` bodies and steps from Celery's synchronous tracer."""

import asyncio
import contextvars
import inspect
import sys
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections

from celery_resilient.execution import timeouts

T = TypeVar("T")


def resolved(value: Any) -> Any:
    """The value itself or, if it is awaitable, what it gives."""
    if not inspect.isawaitable(value):
        return value
    main, context = _with_own_threads(value), contextvars.copy_context()
    if timeouts.is_green():
        # A running loop belongs to its OS thread, which all greenlets share.
        return sys.modules["gevent"].get_hub().threadpool.apply(context.run, (asyncio.run, main))
    if loop_is_running():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(context.run, asyncio.run, main).result()
    # In this very thread, so that `current_task` and the project's thread-locals still hold.
    return asyncio.run(main)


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


async def _with_own_threads(awaitable: Awaitable[T]) -> T:
    """Give the ORM a thread of this job's own, and close its connections as Celery does after a task."""
    async with ThreadSensitiveContext():
        try:
            return await cancellable(awaitable)
        finally:
            await sync_to_async(connections.close_all)()
