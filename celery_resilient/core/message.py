"""A Celery message as it was sent, and the form in which the ledger stores it."""

import zlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, Self

from celery import Celery
from celery.utils.functional import maybe_list
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import serialization

from celery_resilient.core import codec, encryption
from celery_resilient.core.identity import HEADER, KEY_HEADER

_PLAIN, _DEFLATED = b"1", b"z"
_DEFLATE_FROM = 64 * 1024

_OF_ONE_DELIVERY = frozenset(
    (
        *(HEADER, KEY_HEADER, "redelivered", "compression", "x-delivery-count", "x-death"),
        *(
            f"x-{which}-death-{what}"
            for which in ("first", "last")
            for what in ("exchange", "queue", "reason")
        ),
    )
)
_OF_ONE_PUBLISH = frozenset(
    (
        *("delivery_info", "delivery_tag", "body_encoding", "content_type", "content_encoding"),
        *("application_headers", "expiration", "user_id", "exchange", "routing_key", "declare"),
        *("serializer", "compression", "headers", "retry", "retry_policy", "timeout", "confirm_timeout"),
    )
)
_IN_A_PROTOCOL_1_BODY = ("task", "id", "group", "eta", "expires", "retries")


class Message(NamedTuple):
    """All that is needed to run a message, or to publish it. The body is serialised."""

    headers: dict[str, Any]
    properties: dict[str, Any]
    body: bytes
    content_type: str | None
    content_encoding: str | None
    queue: str
    compression: str | None = None
    """How to compress the body on its way out. A body that would not inflate keeps its header instead."""
    route: Sequence[str] | None = None
    """The exchange and the routing key, unless the message goes straight to its queue."""

    def pack(self) -> bytes:
        """The stored form: a format byte, one line of JSON, then the body; encrypted if there are keys."""
        envelope = codec.dumps([self.headers, self.properties, *self[3:]])
        packed = b"%b\n%b" % (envelope.encode(), self.body)
        return encryption.encrypt(
            _PLAIN + packed if len(packed) < _DEFLATE_FROM else _DEFLATED + zlib.compress(packed, 1)
        )

    @classmethod
    def unpack(cls, stored: bytes | memoryview) -> Self:
        plain = encryption.decrypt(stored)
        packed = zlib.decompress(plain[1:]) if plain[:1] == _DEFLATED else plain[1:]
        envelope, _, body = packed.partition(b"\n")
        headers, properties, *rest = codec.loads(envelope.decode())
        return cls(headers, properties, body, *rest)

    @property
    def needs_broker(self) -> bool:
        """Whether only the broker can deliver it: through an exchange, or on an SQS FIFO queue."""
        return bool(self.route) or self.queue.endswith(".fifo") or "MessageGroupId" in self.properties

    def with_headers(self, **changes: Any) -> Self:
        return self._replace(headers=self.headers | changes)

    def decode(self) -> tuple[Any, Any, Any]:
        """The arguments, keyword arguments and canvas. Only for a message whose serializer is trusted."""
        return parts(serialization.loads(self.body, self.content_type, self.content_encoding, force=True))


def parts(payload: Any) -> tuple[Any, Any, Any]:
    """The arguments, keyword arguments and canvas in a decoded body of either protocol."""
    if isinstance(payload, Mapping):
        canvas = {name: payload.get(name) for name in ("callbacks", "errbacks", "chord")}
        return payload.get("args", ()), payload.get("kwargs", {}), canvas
    args, kwargs, canvas = payload
    return args, kwargs, canvas or {}


def lasting_headers(headers: Mapping[str, Any], payload: object) -> dict[str, Any]:
    """The headers that outlast one delivery, with those that a message of protocol 1 has in its body."""
    lasting = {name: value for name, value in headers.items() if name not in _OF_ONE_DELIVERY}
    if isinstance(payload, Mapping):
        return {name: payload[name] for name in _IN_A_PROTOCOL_1_BODY if name in payload} | lasting
    return lasting


def lasting_properties(properties: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in properties.items() if value is not None and name not in _OF_ONE_PUBLISH
    }


def moment_of(app: Celery, header: str | datetime | None) -> float | None:
    """An `eta` or `expires` as seconds since the epoch."""
    return float(maybe_make_aware(maybe_iso8601(header), app.timezone).timestamp()) if header else None


def share_a_stamp(own: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """Compare two sets of Celery's stamped headers, in which a value may be one stamp or a list."""
    return any(
        stamp in (maybe_list(stamps) or ())
        for name, stamps in wanted.items()
        for stamp in maybe_list(own.get(name)) or ()
    )
