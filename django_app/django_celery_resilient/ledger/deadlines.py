"""A deadline on every call that the ledger makes on a connection of its own.

No driver option bounds the wait for a server, or a proxy, that keeps the connection open and does not answer.
So a thread shuts the socket down, and the call fails as if the connection had been lost.
"""

import os
import socket
import time
from contextlib import suppress

from celery_resilient.execution import native_threads

_TICK = 0.25


class Deadline:
    """Watches one connection's socket while `ends_at` is set."""

    def __init__(self, descriptor: int) -> None:
        self.ends_at: float | None = None
        # A copy, so that the number cannot come to mean another socket after the driver has closed its own.
        self._socket = native_threads.socket(fileno=os.dup(descriptor))
        _watchdog.add(self)

    def close(self) -> None:
        _watchdog.deadlines.discard(self)
        self._socket.close()

    def enforce(self, now: float) -> None:
        if (ends_at := self.ends_at) is not None and now > ends_at:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)


class _Watchdog:
    deadlines: set[Deadline]
    _started: bool

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def add(self, deadline: Deadline) -> None:
        self.deadlines.add(deadline)
        if not self._started:
            self._started = True
            native_threads.start(self._run)

    def _reset(self) -> None:
        self.deadlines = set()
        self._started = False

    def _run(self) -> None:
        while True:
            native_threads.sleep(_TICK)
            for deadline in tuple(self.deadlines):
                deadline.enforce(time.monotonic())


_watchdog = _Watchdog()
