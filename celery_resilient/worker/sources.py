"""Which queue a message came from. Its exchange and routing key do not say, since queues share them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kombu import Queue
from kombu.common import Broadcast


class Source:
    """The queue whose message the consumer's thread is handling."""

    name = ""
    is_broadcast = False
    """A broadcast is addressed to one worker's lifetime, so it is no job for the fleet to keep."""

    def follow(self, task_consumer: Any) -> None:
        """Give each queue that Kombu's consumer subscribes to a callback of its own."""
        subscribe, receive = task_consumer._basic_consume, task_consumer._receive_callback

        def subscribe_by_name(queue: Queue, *args: Any, **kwargs: Any) -> Any:
            is_broadcast = _is_broadcast(queue, task_consumer.channel)
            task_consumer._receive_callback = partial(self._receive, queue.name, is_broadcast, receive)
            return subscribe(queue, *args, **kwargs)

        task_consumer._basic_consume = subscribe_by_name

    def _receive(self, name: str, is_broadcast: bool, receive: Callable[[Any], object], raw: Any) -> object:
        self.name, self.is_broadcast = name, is_broadcast
        return receive(raw)


def _is_broadcast(queue: Queue, channel: Any) -> bool:
    # On Redis, every worker gets its own copy of what is sent to a fanout exchange.
    fans_out = queue.exchange is not None and queue.exchange.type == "fanout"
    return isinstance(queue, Broadcast) or (fans_out and getattr(channel, "supports_fanout", False))
