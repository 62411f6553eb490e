"""Time limits on attempts, for every pool, with an exception that `except Exception` lets through."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

from celery.exceptions import SoftTimeLimitExceeded

from celery_resilient.core.durations import in_words
from celery_resilient.errors import TimedOut
from celery_resilient.execution.leftovers import OWN_THREADS, Leftovers
from celery_resilient.execution.leftovers import HardKill as HardKill

T = TypeVar("T")

GRACE = 3.0
"""Seconds for a body to clean up before its process is killed or, on other pools, it is interrupted again."""

_TICK = 0.02
_CANCEL_GRACE = 0.5


class TimeoutInterrupt(BaseException):
    """Unwinds a body that is out of time."""


class Limit:
    """A time limit on one call."""

    def __init__(self, seconds: float, hard_kill: HardKill | None = None, step: str = "") -> None:
        self.cancel: Callable[[], object] | None = None
        """Set while a coroutine runs under the limit, which is cancelled before anything is interrupted."""
        self._seconds, self._backstop, self._step = seconds, hard_kill, step
        self._strikes = 0
        self._strike_at: float | None = None
        self._lock = threading.Lock()
        self._victim = _victim(self)
        self._leftovers = Leftovers(hard_kill, step)

    def call(self, function: Callable[[], T]) -> T:
        """Raise `TimedOut` if the limit struck, whatever the function made of that.

        By then, what the function left running has been ended.
        """
        token = current.set(self)
        try:
            try:
                self._victim.prepare()
                self._start(self._seconds)
                result = self._leftovers.call(function)
            finally:
                self._end()
        except BaseException as error:
            self._end()  # The interrupt may have hit the first call.
            if self._strikes or isinstance(error, SoftTimeLimitExceeded):
                self._leftovers.end()
            if not self._strikes or isinstance(error, SystemExit | KeyboardInterrupt):
                raise
            raise self._timed_out().with_traceback(error.__traceback__) from None
        finally:
            current.reset(token)
        if self._strikes:
            self._leftovers.end()
            raise self._timed_out()
        return result

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._strikes:
            raise TimeoutInterrupt
        left = self._stop()
        try:
            yield
        finally:
            if left is not None:
                self._start(left)

    @property
    def has_struck(self) -> bool:
        return self._strikes > 0 and self._strike_at is not None

    def is_due(self, now: float) -> bool:
        strike_at = self._strike_at
        return strike_at is not None and now >= strike_at

    def strike(self, now: float) -> None:
        with self._lock:
            if not self.is_due(now):
                return  # The call has just ended.
            self._strikes += 1
            if (cancel := self.cancel) and (self._strikes == 1 or is_green()):
                self._strike_at = now + _CANCEL_GRACE
                with suppress(RuntimeError):  # Its loop has just closed.
                    self._leftovers.stop_during(cancel)
            else:
                self._strike_at = now + GRACE + 1
                self._leftovers.stop_during(self._victim.interrupt)

    def _start(self, seconds: float) -> None:
        if self._backstop:
            self._backstop.arm(max(seconds, 0) + GRACE, self._step)
        self._strike_at = time.monotonic() + seconds
        _watchdog[0].watch(self)

    def _stop(self) -> float | None:
        with self._lock:
            strike_at, self._strike_at = self._strike_at, None
        _watchdog[0].limits.discard(self)
        if self._backstop:
            self._backstop.disarm()
        return None if strike_at is None else strike_at - time.monotonic()

    def _end(self) -> None:
        self._stop()
        self._victim.spare()

    def _timed_out(self) -> TimedOut:
        return TimedOut(f"no answer within {in_words(self._seconds)}")


current: ContextVar[Limit | None] = ContextVar("limit", default=None)


def call_without_limit(function: Callable[[], T], hard_kill: HardKill | None = None, step: str = "") -> T:
    """Call a body or step whose policy sets no limit. Celery's own limits or a crash may still end it."""
    leftovers = Leftovers(hard_kill, step)
    try:
        return leftovers.call(function)
    except SoftTimeLimitExceeded:
        leftovers.end()
        raise


def is_green() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


class _Thread:
    """Python raises the exception in the thread when it next runs Python code."""

    def __init__(self, limit: Limit) -> None:
        self._limit = limit
        self._id = threading.get_ident()

    def prepare(self) -> None:
        pass

    def interrupt(self) -> None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self._id), ctypes.py_object(TimeoutInterrupt)
        )

    def spare(self) -> None:
        pass


class _MainThread(_Thread):
    """A signal also ends a sleep or a wait on a socket."""

    def prepare(self) -> None:
        self._previous = signal.signal(signal.SIGALRM, self._handle)

    def interrupt(self) -> None:
        signal.pthread_kill(self._id, signal.SIGALRM)

    def spare(self) -> None:
        signal.signal(signal.SIGALRM, self._previous or signal.SIG_DFL)

    def _handle(self, *_args: object) -> None:
        if self._limit.has_struck:
            raise TimeoutInterrupt


class _Greenlet(_Thread):
    def prepare(self) -> None:
        self._gevent = sys.modules["gevent"]
        self._greenlet, self._hub = self._gevent.getcurrent(), self._gevent.get_hub()

    def interrupt(self) -> None:
        self._hub.loop.run_callback_threadsafe(self._throw)

    def _throw(self) -> None:
        if self._limit.has_struck:
            self._greenlet.throw(TimeoutInterrupt)


def _victim(limit: Limit) -> _Thread:
    if is_green():
        return _Greenlet(limit)
    return (_MainThread if threading.current_thread() is threading.main_thread() else _Thread)(limit)


class _Watchdog:
    """One thread a process, started by the first limit, and asleep while there is none."""

    def __init__(self) -> None:
        self.limits: set[Limit] = set()
        self._needed = threading.Event()
        self._unstarted = threading.Lock()

    def watch(self, limit: Limit) -> None:
        self.limits.add(limit)
        self._needed.set()
        if self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._run, name=f"{OWN_THREADS}watchdog", daemon=True).start()

    def _run(self) -> None:
        while self._needed.wait():
            self._needed.clear()
            time.sleep(_TICK)
            while limits := tuple(self.limits):
                now = time.monotonic()
                for limit in limits:
                    if limit.is_due(now):
                        limit.strike(now)
                time.sleep(_TICK)


_watchdog = [_Watchdog()]
os.register_at_fork(after_in_child=lambda: _watchdog.__setitem__(0, _Watchdog()))
