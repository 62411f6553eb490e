"""The one rule for acking wake-ups and stored messages: when the worker has room for another job.

So the broker's queue length follows the backlog that could run, which is what autoscalers watch.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from kombu.exceptions import MessageStateError

from celery_resilient.sending import wakeups
from celery_resilient.worker.ack_allowance import AckAllowance

logger = logging.getLogger("celery_resilient")

_LEASES_AT_MOST = 6


class Acks:
    """The unacked messages of one connection. It runs on the consumer's thread."""

    def __init__(self, consumer: Any, allowance: AckAllowance, lease: float) -> None:
        self.allowance, self._errors = allowance, consumer.connection_errors
        self._channel = consumer.task_consumer.channel
        visibility = consumer.connection.transport_options.get("visibility_timeout") or float("inf")
        self._longest = min(_LEASES_AT_MOST * lease, visibility / 2)
        """Seconds after which a message is acked anyway, well before any broker's timeout."""
        self._waiting: deque[tuple[float, Any]] = deque()
        self.on_stored: Callable[[Sequence[Any]], None] = lambda messages: None

    def is_live(self, raw: Any) -> bool:
        """Whether the message came by this connection.

        The broker delivers a lost connection's messages again.
        """
        return raw.channel is self._channel

    def add(self, messages: Sequence[Any]) -> None:
        """Queue for their acks messages that are stored, or that were only wake-ups."""
        live, now = [raw for raw in messages if self.is_live(raw)], time.monotonic()
        self.on_stored(live)
        self._waiting.extend((now, raw) for raw in live)
        self.release()

    def release(self) -> None:
        """Ack as many messages as the allowance covers, and any that have waited too long."""
        while self._waiting and (
            self.allowance.left or self._waiting[0][0] < time.monotonic() - self._longest
        ):
            self.allowance.spend(min(self.allowance.left, 1))
            self._ack(self._waiting.popleft()[1])

    def close(self) -> None:
        """Ack the stored messages, and leave the wake-ups for other workers."""
        for _, raw in self._waiting:
            if wakeups.HEADER not in (raw.headers or ()):
                self._ack(raw)
        self._waiting.clear()
        self._channel = None

    def _ack(self, raw: Any) -> None:
        with suppress(MessageStateError, *self._errors):
            raw.ack()
