"""Running calls on the consumer's thread, which alone may use its connection and feed its pool."""

import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery.concurrency import solo

from celery_resilient.worker.threads import Loop, log_errors

_TICK = 0.02
_UNTIL_WOKEN = 3600.0


class ConsumerBridge(Loop):
    """With an event loop, a socket wakes it. Without one (gevent, or a broker that is polled), the calls run
    in this object's own thread, except on the solo pool, where they run between two waits for a message.
    """

    def __init__(self, consumer: Any) -> None:
        super().__init__()
        self._consumer = consumer
        self.is_solo = isinstance(consumer.pool, solo.TaskPool)
        """Bodies run on the consumer's own thread."""
        self._calls: deque[Callable[[], object]] = deque()
        self._sockets: tuple[socket.socket, socket.socket] | None = None
        self._is_rung = False
        if consumer.hub is None and not self.is_solo:
            self.start()

    def call(self, function: Callable[..., object], *args: Any) -> None:
        self._calls.append(partial(function, *args))
        self.ring()

    def ring(self) -> None:
        """Wake the consumer, which may be asleep."""
        if self._sockets is None:
            self.wake()
        elif not self._is_rung:
            self._is_rung = True
            with suppress(BlockingIOError):
                self._sockets[1].send(b"!")

    def listen(self, hub: Any) -> None:
        if self._sockets is None:
            self._sockets = socket.socketpair()
            for end in self._sockets:
                end.setblocking(False)
        # By number, because a hub that is reset closes the sockets that it was given.
        hub.add_reader(self._sockets[0].fileno(), self._answer, self._sockets[0])
        self._is_rung = False
        self.ring()

    def shorten_waits(self, connection: Any) -> None:
        """Keep a consumer with no event loop from waiting two seconds at a time for a message."""
        kombus = connection.drain_events

        def drain_events(timeout: float | None = None) -> None:
            if self.is_solo:
                self.round()
            kombus(timeout=0.001 if self._calls else _TICK)

        connection.drain_events = drain_events

    def round(self) -> float:
        for _ in range(len(self._calls)):
            log_errors(self._calls.popleft())
        return _UNTIL_WOKEN

    def _answer(self, receiver: socket.socket) -> None:
        with suppress(BlockingIOError):
            receiver.recv(4096)
        self._is_rung = False
        self.round()
