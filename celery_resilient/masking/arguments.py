"""Mask a task's arguments, in a walk that is bounded however large they are."""

import datetime
import operator
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import unquote
from uuid import UUID

from celery_resilient.masking.names import looks_secret
from celery_resilient.masking.text import MASK, USERINFO, cover, forms_of, literal_spans, secret_spans

_ELIDED = "..."

_MOST_DEPTH = 6
_MOST_ITEMS = 50
_MOST_VALUES = 500
_LONGEST_STRING = 1000
_MOST_CHARACTERS = 10_000
_HARMLESS = frozenset(
    {
        type(None),
        bool,
        int,
        float,
        Decimal,
        UUID,
        datetime.date,
        datetime.time,
        datetime.datetime,
        datetime.timedelta,
    }
)


class Masked(NamedTuple):
    """Arguments fit for display, and the secrets taken out of them, to pass to `mask_text`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    secrets: tuple[str, ...]


def mask_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str], sensitive: Collection[str]
) -> Masked:
    """Mask the parameters and nested keys that are `sensitive` or look secret, and credentials in strings.

    `names` are the positional parameters, the last of which may be "*rest". What is too deep or too
    long is elided, and other objects show only their type. If nothing changed, `args` and `kwargs`
    come back as the very same objects.
    """
    masker = _Masker(sensitive, ())
    shown = masker.call(args, kwargs, names)
    secrets = tuple(masker.secrets)
    if secrets:
        # A secret may be repeated under an innocent name.
        known = forms_of(secret[:_LONGEST_STRING] for secret in secrets)
        shown = _Masker(sensitive, known).call(args, kwargs, names)
    return Masked(*shown, secrets)


class _Masker:
    """One bounded walk. Each method returns the object that it was given if that can be shown as it is."""

    def __init__(self, sensitive: Collection[str], known: Collection[str]) -> None:
        self.sensitive, self.known = sensitive, known
        self.secrets: dict[str, None] = {}
        self.values_left = self.secrets_left = _MOST_VALUES
        self.characters_left = _MOST_CHARACTERS

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str]) -> tuple[Any, Any]:
        rest = names[-1][1:] if names and names[-1].startswith("*") else None
        named = len(names) - (rest is not None)
        shown = [
            self.named(names[index] if index < named else rest, value, 0)
            for index, value in enumerate(islice(args, _MOST_ITEMS))
        ]
        shown_args = args if _unchanged(args, shown) else tuple(shown)
        shown_kwargs = self.mapping(kwargs, 0) if kwargs else kwargs
        return shown_args, shown_kwargs

    def named(self, name: object, value: object, depth: int) -> object:
        if isinstance(name, bytes):
            name = name.decode("latin-1")
        if isinstance(name, str) and (name in self.sensitive or looks_secret(name)):
            self.remember(value, 0)
            return MASK
        return self.value(value, depth)

    def value(self, value: object, depth: int) -> object:
        self.values_left -= 1
        if type(value) in _HARMLESS:
            return value
        if self.values_left < 0 or depth > _MOST_DEPTH:
            return _ELIDED
        try:
            return self.text(value) if type(value) is str else self.other(value, depth + 1)
        except Exception:  # A broken container must not fail the job that it is an argument of.
            return _placeholder(value)

    def other(self, value: object, depth: int) -> object:
        if isinstance(value, str):
            return self.text(str.__str__(value))
        if isinstance(value, Mapping):
            return self.mapping(value, depth)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self.mapping(dict(zip(value._fields, value, strict=False)), depth)
        if isinstance(value, list | tuple | set | frozenset):
            return self.items(value, depth)
        if isinstance(value, int):
            return int(value)
        # It is not shown, but an error's message may quote the secrets in it.
        self.mapping(_fields(value), depth)
        return _placeholder(value)

    def text(self, text: str) -> str:
        room = max(0, min(_LONGEST_STRING, self.characters_left))
        self.characters_left -= min(len(text), room)
        # Looking past the cut finds the secrets that straddle it.
        seen = text[: 2 * room]
        spans = secret_spans(seen)
        for start, end in spans:
            self.remember_found(seen[start:end])
        if self.known:
            spans += literal_spans(seen, self.known)
        if len(text) <= room:
            return cover(text, spans) if spans else text
        # A word cut short could be the start of a credential that is no longer recognised as one.
        return cover(text[: text.rfind(" ", 0, room) + 1], spans) + _ELIDED

    def mapping(self, mapping: Mapping[Any, Any], depth: int) -> object:
        shown, same = {}, type(mapping) is dict and len(mapping) <= _MOST_ITEMS
        for key, value in islice(mapping.items(), _MOST_ITEMS):
            shown_key, shown_value = self.key(key, depth), self.named(key, value, depth)
            same = same and shown_key is key and shown_value is value
            shown[shown_key] = shown_value
        if len(mapping) > _MOST_ITEMS:
            shown[_ELIDED] = _ELIDED
        return mapping if same else shown

    def key(self, key: object, depth: int) -> object:
        if depth == 0 and type(key) is str and len(key) <= 100 and key.isidentifier():
            return key  # a parameter's name
        shown = self.value(key, depth)
        return shown if shown is key or isinstance(shown, str | int) else _placeholder(key)

    def items(self, items: Collection[Any], depth: int) -> object:
        shown = [self.item(item, depth) for item in islice(items, _MOST_ITEMS)]
        if _unchanged(items, shown) and type(items) in (list, tuple, set, frozenset):
            return items
        return tuple(shown) if isinstance(items, tuple) else shown

    def item(self, item: Any, depth: int) -> object:
        """Headers and query parameters often come as a list of (name, value) pairs."""
        is_pair = type(item) in (list, tuple) and len(item) == 2 and type(item[0]) in (str, bytes)
        if not is_pair or self.values_left < 0:
            return self.value(item, depth)
        shown = [self.value(item[0], depth + 1), self.named(item[0], item[1], depth + 1)]
        return item if _unchanged(item, shown) else type(item)(shown)

    def remember(self, secret: object, depth: int) -> None:
        """Keep every string in a masked value."""
        self.secrets_left -= 1
        if self.secrets_left < 0 or depth > _MOST_DEPTH or secret is None or isinstance(secret, bool):
            return
        with suppress(Exception):
            if isinstance(secret, str | bytes | int | float | Decimal | UUID):
                text = secret.decode(errors="replace") if isinstance(secret, bytes) else str(secret)
                # The last word is the credential in "Bearer abc", which a server may quote alone.
                scheme, _, credential = text.partition(" ")
                self.keep(text, credential if scheme.lower() in ("bearer", "basic", "token") else "")
                self.keep_password(text)
                return
            inner = secret if isinstance(secret, list | tuple | set | frozenset) else _fields(secret).values()
            for value in islice(inner, _MOST_ITEMS):
                self.remember(value, depth + 1)

    def keep_password(self, text: str) -> None:
        if userinfo := USERINFO.search(text, 0, _LONGEST_STRING):
            self.remember_found(userinfo[1])

    def remember_found(self, found: str) -> None:
        """Keep a credential from inside a string, and the password alone if it is "user:password"."""
        password = found.partition(":")[2]
        self.keep(found, unquote(found), password, unquote(password))

    def keep(self, *secrets: str) -> None:
        if len(self.secrets) < _MOST_VALUES:
            self.secrets.update(dict.fromkeys(filter(None, secrets)))


def _unchanged(items: Collection[Any], shown: list[object]) -> bool:
    """Tell whether `shown` is all of `items`, untouched. If it is cut short, mark that at its end."""
    if len(shown) < len(items):
        shown.append(_ELIDED)
        return False
    return all(map(operator.is_, items, shown))


def _fields(value: object) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    names = getattr(type(value), "__dataclass_fields__", None)
    return {name: getattr(value, name, None) for name in names} if names else getattr(value, "__dict__", {})


def _placeholder(value: object) -> str:
    return f"<{type(value).__name__}>"
