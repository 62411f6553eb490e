"""Acks to Redis in batches. One at a time, they are a fifth of the parent's work for a job."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from kombu.transport import virtual

from celery_resilient.worker.request import ARRIVAL

_LINGER = 0.05


class RedisAcks:
    """Frees a tracked message's place in the prefetch window at once, and its record in Redis a moment later.

    If that moment never comes, the message is restored, and is one more duplicate that loses its claim.
    """

    def __init__(self, consumer: Any) -> None:
        self._timer, self._qos = consumer.timer, consumer.task_consumer.channel.qos
        self._tags: list[str] = []
        self._errors = consumer.connection_errors
        self._qos.ack = partial(self._ack, self._qos.ack)
        self._acked = threading.Event()
        if consumer.hub is None:
            connection = consumer.connection
            connection.drain_events = partial(self._drain_with_room, connection.drain_events)

    def flush(self) -> None:
        tags, self._tags = self._tags, []
        if tags:
            # With no MULTI, which a Redis that is out of memory refuses even for deletes.
            with suppress(*self._errors), self._qos.channel.conn_or_acquire() as client:
                pipe = client.pipeline(transaction=False)
                pipe.hdel(self._qos.unacked_key, *tags).zrem(self._qos.unacked_index_key, *tags).execute()

    def _drain_with_room(self, kombus: Callable[..., None], timeout: float | None = None) -> None:
        """Without an event loop, Kombu would sleep out its timeout although an ack has made room."""
        self._acked.clear()
        if not (self._qos.can_consume() or self._acked.wait(timeout)):
            raise TimeoutError
        kombus(timeout=timeout)

    def _ack(self, kombus: Any, tag: str) -> None:
        if hasattr(self._qos._delivered.get(tag), ARRIVAL):
            virtual.QoS.ack(self._qos, tag)
            if not self._tags:
                self._timer.call_after(_LINGER, self.flush)
            self._tags.append(tag)
        else:
            kombus(tag)
        self._acked.set()
