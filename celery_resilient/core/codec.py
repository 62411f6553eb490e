"""Kombu's JSON, which knows dates, decimals and bytes, without building a coder for each call."""

import json
from collections.abc import Callable
from typing import Any

from kombu.utils import json as kombus


class _Encoder(kombus.JSONEncoder):
    def default(self, value: object) -> Any:
        return super().default(bytes(value) if isinstance(value, bytearray) else value)  # AMQP has them.


dumps: Callable[[object], str] = _Encoder().encode
_typed = json.JSONDecoder(object_hook=kombus.object_hook).decode


def loads(text: str) -> Any:
    return _typed(text) if "__type__" in text else json.loads(text)
