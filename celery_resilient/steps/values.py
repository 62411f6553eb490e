"""A step's value as text: Kombu's JSON, made safe for dictionaries that look like Kombu's own envelopes."""

import json
from typing import Any

from kombu.utils.json import object_hook

from celery_resilient.core import codec

_ENVELOPE = {"__type__", "__value__"}
_PLAIN_DICT = "celery_resilient.dict"


def dumps(value: object) -> str:
    text = codec.dumps(value)
    return codec.dumps(_escaped(value)) if '"__type__"' in text else text


def _escaped(value: object) -> object:
    if isinstance(value, dict):
        items = {key: _escaped(each) for key, each in value.items()}
        is_lookalike = items.keys() == _ENVELOPE
        return {"__type__": _PLAIN_DICT, "__value__": list(items.items())} if is_lookalike else items
    return [_escaped(each) for each in value] if isinstance(value, list | tuple) else value


def _decoded(found: dict[str, Any]) -> Any:
    if found.keys() != _ENVELOPE:
        return found
    if found["__type__"] == _PLAIN_DICT:
        return dict(found["__value__"])
    try:
        return object_hook(found)
    except (ValueError, TypeError, ArithmeticError, AttributeError):
        return found  # No encoder wrote it: it came from a `__json__` method, or was stored unescaped.


loads = json.JSONDecoder(object_hook=_decoded).decode
