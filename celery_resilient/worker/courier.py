"""Getting things done on the consumer's thread, which alone may use its connection."""

import socket
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery.concurrency import solo


class Courier:
    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self.is_solo = isinstance(consumer.pool, solo.TaskPool)
        """Bodies run on the consumer's own thread."""
        self._thread = threading.get_ident()
        self._bell: tuple[socket.socket, socket.socket] | None = None

    @property
    def connection(self) -> int:
        """A number that changes when the consumer loses the broker."""
        return self._consumer.restart_count  # type: ignore[no-any-return]

    def listen(self, hub: Any) -> None:
        if self._bell is None:
            self._bell = socket.socketpair()
            for end in self._bell:
                end.setblocking(False)
        # By number, because a hub that is reset closes the sockets that it was given.
        hub.add_reader(self._bell[0].fileno(), _answer, self._bell[0])

    def call(self, function: Callable[..., object], *args: Any) -> None:
        self._consumer.call_soon(function, *args)
        self._ring()

    def flush(self) -> None:
        """Hurry an ack that has just been handed to the consumer, which may be asleep."""
        at_home = threading.get_ident() == self._thread
        if self._consumer.hub is None:
            if at_home or not self.is_solo:
                self._consumer.perform_pending_operations()
        elif not at_home:
            self._ring()

    def at_once(self, acknowledge: Callable[[], None]) -> None:
        """Send an ack from inside a task on the solo pool, where the event loop stands still."""
        if (hub := self._consumer.hub) is None:
            acknowledge()
            return
        # What was waiting already may read the next message, and so start its task inside this one.
        waiting = hub._pop_ready()
        acknowledge()
        acks = hub._pop_ready()
        for callback in waiting:
            hub.call_soon(callback)
        for ack in acks:
            ack()

    def narrow_window_for(self, request: object) -> None:
        """Keep a message that is acked before its time from making room for another while it lives."""
        qos = self._consumer.qos
        if qos.value > 1:
            qos.decrement_eventually()
            weakref.finalize(request, self.call, qos.increment_eventually).atexit = False

    def refund_rate_limit(self, task_name: str) -> None:
        """A duplicate has run nothing. Charged for its copies, a backlog would only ever grow."""
        self.call(self._refund, task_name)

    def _refund(self, task_name: str) -> None:
        if bucket := self._consumer.task_buckets[task_name]:
            bucket._tokens = bucket.capacity
            self._consumer._schedule_bucket_request(bucket)

    def _ring(self) -> None:
        if self._bell:
            with suppress(BlockingIOError):
                self._bell[1].send(b"!")


def _answer(bell: socket.socket) -> None:
    with suppress(BlockingIOError):
        bell.recv(4096)
