"""Acks to Redis in batches. One at a time, they are a fifth of the parent's work for a job."""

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

    def flush(self) -> None:
        tags, self._tags = self._tags, []
        if tags:
            with suppress(*self._errors), self._qos.pipe_or_acquire() as pipe:
                pipe.zrem(self._qos.unacked_index_key, *tags).hdel(self._qos.unacked_key, *tags).execute()

    def _ack(self, kombus: Any, tag: str) -> None:
        if not hasattr(self._qos._delivered.get(tag), ARRIVAL):
            kombus(tag)
            return
        virtual.QoS.ack(self._qos, tag)
        if not self._tags:
            self._timer.call_after(_LINGER, self.flush)
        self._tags.append(tag)
