"""Virtual transports of our own. Kombu lets one store a message only through a private method."""

from collections.abc import Callable
from typing import Any

from kombu import Connection
from kombu.transport import virtual


class StoringChannel(virtual.Channel):
    """A channel that keeps each published message in its own way."""

    def store(self, queue: str, message: dict[str, Any]) -> None:
        raise NotImplementedError

    def _put(self, queue: str, message: dict[str, Any], **_kwargs: Any) -> None:
        self.store(queue, message)


def catching(catch: Callable[[Any, str], object]) -> Connection:
    """A connection to no broker, which hands each published message and its queue to `catch`."""
    return Connection(transport=_CatchingTransport, transport_options={"catch": catch})


class _CatchingChannel(StoringChannel):
    def store(self, queue: str, message: dict[str, Any]) -> None:
        self.connection.client.transport_options["catch"](self.Message(message, channel=self), queue)


class _CatchingTransport(virtual.Transport):
    Channel = _CatchingChannel
    driver_type = driver_name = "memory"
