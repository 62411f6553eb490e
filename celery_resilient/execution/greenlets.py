"""Running an event loop for a greenlet of the gevent pool.

A running loop belongs to its OS thread, which all greenlets share, so the loop gets a thread of its own.
Django refuses to work in that thread, and the job's sockets cannot, so sync code goes back to the greenlet.
"""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

T = TypeVar("T")


class GreenletExecutor(Executor):
    """Runs what any thread submits in the greenlet that made it, while that greenlet is in `serve`."""

    def __init__(self) -> None:
        self._hub = import_module("gevent").get_hub()
        self._calls = import_module("gevent.queue").Queue()
        self._is_over = False

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self._hub.loop.run_callback_threadsafe(self._receive, future, partial(fn, *args, **kwargs))
        return future

    def serve(self, function: Callable[[], T]) -> T:
        """Call the function in an OS thread, and run what is submitted until it returns."""
        outcome: Future[T] = Future()
        thread = self._hub.threadpool.spawn(_settle, outcome, function)
        thread.rawlink(lambda _: self._calls.put(None))
        try:
            while call := self._calls.get():
                _settle(*call)
        finally:
            self._is_over = True
            while not self._calls.empty():
                if call := self._calls.get():
                    call[0].cancel()
        return outcome.result()

    def _receive(self, future: Future[Any], function: Callable[[], Any]) -> None:
        if self._is_over:  # Celery's time limit has ended the greenlet.
            future.cancel()
        else:
            self._calls.put((future, function))


def _settle(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
