"""A Celery message as it was sent, and the form in which the ledger stores it."""

import zlib
from typing import Any, NamedTuple, Self

from celery_resilient.core import codec

_PLAIN, _DEFLATED = b"1", b"z"
_HEADERS_AT_MOST = 100_000
_DEFLATE_FROM = 64 * 1024


class Message(NamedTuple):
    """All that is needed to publish a message again. The body is serialised, and is never decoded here."""

    headers: dict[str, Any]
    properties: dict[str, Any]
    body: bytes
    content_type: str | None
    content_encoding: str | None
    queue: str
    compression: str | None = None
    """How to compress the body on its way out. A body that would not inflate keeps its header instead."""

    def pack(self) -> bytes:
        """The stored form: a format byte, one line of JSON, then the body."""
        envelope = codec.dumps([self.headers, self.properties, *self[3:]])
        packed = b"%b\n%b" % (envelope.encode(), self.body)
        return _PLAIN + packed if len(packed) < _DEFLATE_FROM else _DEFLATED + zlib.compress(packed, 1)

    @classmethod
    def unpack(cls, stored: bytes | memoryview) -> Self:
        packed = zlib.decompress(stored[1:]) if bytes(stored[:1]) == _DEFLATED else bytes(stored[1:])
        envelope, _, body = packed.partition(b"\n")
        headers, properties, *rest = codec.loads(envelope.decode())
        return cls(headers, properties, body, *rest)

    def exceeds(self, capacity: int) -> bool:
        """Whether its stored form has more bytes. Packing is too slow to do for every message."""
        return len(self.body) + _HEADERS_AT_MOST > capacity and len(self.pack()) > capacity

    def with_headers(self, **changes: Any) -> Self:
        return self._replace(headers=self.headers | changes)
