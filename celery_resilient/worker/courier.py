"""Getting things done on the consumer's thread, which alone may use its connection."""

import socket
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class Courier:
    def __init__(self, consumer: Any, *, is_solo: bool) -> None:
        self._consumer, self._is_solo = consumer, is_solo
        self._thread = threading.get_ident()
        self._bell: tuple[socket.socket, socket.socket] | None = None

    def listen(self, hub: Any) -> None:
        if self._bell is None:
            self._bell = socket.socketpair()
            for end in self._bell:
                end.setblocking(False)
        # By number, because a hub that is reset closes the sockets that it was given.
        hub.add_reader(self._bell[0].fileno(), self._answer)

    def call(self, function: Callable[..., object], *args: Any) -> None:
        self._consumer.call_soon(function, *args)
        self._ring()

    def flush(self) -> None:
        """Hurry an ack that has just been handed to the consumer, which may be asleep or inside a task."""
        hub = self._consumer.hub
        if hub is None:
            if not self._is_solo or threading.get_ident() == self._thread:
                self._consumer.perform_pending_operations()
        elif threading.get_ident() != self._thread:
            self._ring()
        elif self._is_solo:
            for ready in hub._pop_ready():
                ready()

    def narrow_window_for(self, request: object) -> None:
        """Keep a message that is acked, yet unstarted, from making room for another while it lives."""
        qos = self._consumer.qos
        if qos.value > 1:
            qos.decrement_eventually()
            weakref.finalize(request, self.call, qos.increment_eventually).atexit = False

    def _ring(self) -> None:
        if self._bell:
            with suppress(BlockingIOError):
                self._bell[1].send(b"!")

    def _answer(self) -> None:
        if self._bell:
            with suppress(BlockingIOError):
                self._bell[0].recv(4096)
