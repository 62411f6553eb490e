"""Mask a task's arguments, in a walk that is bounded however large they are."""

import datetime
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import unquote
from uuid import UUID

from celery_resilient.masking.names import looks_secret
from celery_resilient.masking.text import MASK, USERINFO, cover, forms_of, literal_spans, secret_spans

_ELIDED = "..."

_LONGEST_KNOWN = 1000
_LONGEST_PLAIN, _MOST_PLAIN_FIELDS = 100, 8
_FIELD_NAME = re.compile(r"[A-Za-z_-]{1,24}")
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


class Bounds(NamedTuple):
    """How far a walk goes. What lies beyond is elided."""

    depth: int
    items: int
    """Of one list or dictionary."""
    values: int
    string: int
    characters: int
    secrets: int = 500
    """How many of those that it masks it also remembers."""


SHOWN = Bounds(depth=6, items=50, values=500, string=1000, characters=10_000)
"""Enough to fill the text that stands for the arguments."""
SEARCHED = Bounds(depth=40, items=200_000, values=200_000, string=2_000_000, characters=2_000_000)
"""To learn whether there is any secret at all."""


class Parameters(NamedTuple):
    names: Sequence[str]
    """The positional ones, the last of which may be "*rest"."""
    sensitive: Collection[str]


ParametersOf = Callable[[str], Parameters | None]
"""Those of the task that has this name, if it is known."""


class Masked(NamedTuple):
    """Arguments fit for display, and the secrets taken out of them, to pass to `mask_text`."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    secrets: tuple[str, ...] = ()
    has_secrets: bool = False
    is_complete: bool = True
    """Nothing was elided, so no secret has gone unseen."""


def mask_arguments(
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    names: Sequence[str],
    sensitive: Collection[str],
    bounds: Bounds = SHOWN,
    parameters_of: ParametersOf = lambda _name: None,
) -> Masked:
    """Mask the parameters and nested keys that are `sensitive` or look secret, and credentials in strings.

    A signature among the arguments is masked by its own task's parameters. Objects show only their type.
    If nothing changed, `args` and `kwargs` come back as the very same objects.
    """
    if _are_plain(args, kwargs, names, sensitive):
        return Masked(args, kwargs)
    masker = _Masker(sensitive, (), bounds, parameters_of)
    shown = masker.call(args, kwargs, names, 0)
    secrets = tuple(masker.secrets)
    if secrets and bounds is SHOWN:
        # A secret may be repeated under an innocent name.
        known = forms_of(secret[:_LONGEST_KNOWN] for secret in secrets)
        shown = _Masker(sensitive, known, bounds, parameters_of).call(args, kwargs, names, 0)
    return Masked(*shown, secrets, masker.has_secrets, masker.is_complete)


def _are_plain(
    args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str], sensitive: Collection[str]
) -> bool:
    """Whether the call needs no walk: a few numbers, words and small records under ordinary names."""
    if sensitive or len(args) + len(kwargs) > SHOWN.items:
        return False
    for value in (*args, *kwargs.values()):
        if not (_is_plain_value(value) or _is_plain_record(value)):
            return False
    named = (name.removeprefix("*") for name in names[: len(args)])
    return all(map(_is_plain_name, (*named, *kwargs)))


def _is_plain_record(value: object) -> bool:
    if type(value) is not dict or len(value) > _MOST_PLAIN_FIELDS:
        return False
    return all(map(_is_plain_name, value)) and all(map(_is_plain_value, value.values()))


def _is_plain_value(value: object) -> bool:
    if type(value) is str:
        return len(value) <= _LONGEST_PLAIN and not secret_spans(value)
    return type(value) in _HARMLESS


def _is_plain_name(name: object) -> bool:
    return type(name) is str and len(name) <= _LONGEST_PLAIN and _is_ordinary(name)


@lru_cache(maxsize=4096)
def _is_ordinary(name: str) -> bool:
    return not (looks_secret(name) or secret_spans(name))


class _Masker:
    """One bounded walk. Each method returns the object that it was given if that can be shown as it is."""

    def __init__(
        self, sensitive: Collection[str], known: Collection[str], bounds: Bounds, parameters_of: ParametersOf
    ) -> None:
        self.sensitive, self.known, self.bounds, self.parameters_of = sensitive, known, bounds, parameters_of
        self.secrets: dict[str, None] = {}
        self.has_secrets, self.is_complete = False, True
        self.values_left, self.secrets_left = bounds.values, bounds.secrets
        self.characters_left = bounds.characters

    def call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str], depth: int
    ) -> tuple[Any, Any]:
        rest = names[-1][1:] if names and names[-1].startswith("*") else None
        named = len(names) - (rest is not None)
        shown = [
            self.named(names[index] if index < named else rest, value, depth)
            for index, value in enumerate(islice(args, self.bounds.items))
        ]
        shown_args = args if self.unchanged(args, shown) else tuple(shown)
        shown_kwargs = self.mapping(kwargs, depth) if kwargs else kwargs
        return shown_args, shown_kwargs

    def signature(self, signature: Mapping[str, Any], depth: int) -> object:
        """Of an unknown task, or one whose sender wrote its own `argsrepr`, every argument is masked."""
        args, kwargs, options = signature["args"], signature["kwargs"], signature["options"]
        parameters, outer = self.parameters_of(signature["task"]), self.sensitive
        if parameters is None or options.get("argsrepr") or options.get("kwargsrepr"):
            parameters = Parameters(("*all",), ("all", *kwargs))
        self.sensitive = (*outer, *parameters.sensitive)
        try:
            shown_args, shown_kwargs = self.call(args, kwargs, parameters.names, depth)
        finally:
            self.sensitive = outer
        rest = {name: value for name, value in signature.items() if name not in ("args", "kwargs")}
        shown_rest = self.mapping(rest, depth)
        if shown_args is args and shown_kwargs is kwargs and shown_rest is rest and type(signature) is dict:
            return signature
        return {"task": shown_rest["task"], "args": shown_args, "kwargs": shown_kwargs, **shown_rest}

    def named(self, name: object, value: object, depth: int) -> object:
        if type(name) is bytes:
            name = name.decode("latin-1")
        if isinstance(name, str) and (name in self.sensitive or looks_secret(name)):
            self.remember(value, 0)
            return MASK
        return self.value(value, depth)

    def value(self, value: object, depth: int) -> object:
        self.values_left -= 1
        if type(value) in _HARMLESS:
            return value
        if self.values_left < 0 or depth > self.bounds.depth:
            return self.elided()
        try:
            return self.text(value) if type(value) is str else self.other(value, depth + 1)
        except Exception:  # A broken container must not fail the job that it is an argument of.
            self.is_complete = False
            return _placeholder(value)

    def other(self, value: object, depth: int) -> object:
        if type(value) is list:
            return self.items(value, depth)
        if isinstance(value, str):
            return self.text(str.__str__(value))
        if isinstance(value, Mapping):
            is_signature = "task" in value and _is_signature(value)
            return self.signature(value, depth) if is_signature else self.mapping(value, depth)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self.mapping(dict(zip(value._fields, value, strict=False)), depth)
        if isinstance(value, list | tuple | set | frozenset):
            return self.items(value, depth)
        if isinstance(value, int):
            return int(value)
        # It is not shown, but an error's message may quote the secrets in it.
        fields = _fields(value)
        is_clean = self.mapping(fields, depth) is fields
        return value if is_clean and self.bounds is SEARCHED else _placeholder(value)

    def text(self, text: str) -> str:
        room = max(0, min(self.bounds.string, self.characters_left))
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
        return cover(text[: text.rfind(" ", 0, room) + 1], spans) + self.elided()

    def mapping(self, mapping: Mapping[Any, Any], depth: int) -> Mapping[Any, Any]:
        shown, same = {}, type(mapping) is dict and len(mapping) <= self.bounds.items
        for key, value in islice(mapping.items(), self.bounds.items):
            shown_key, shown_value = self.key(key, depth), self.named(key, value, depth)
            same = same and shown_key is key and shown_value is value
            shown[shown_key] = shown_value
        if len(mapping) > self.bounds.items:
            shown[_ELIDED] = self.elided()
        return mapping if same else shown

    def key(self, key: object, depth: int) -> object:
        if depth == 0 and type(key) is str and len(key) <= 100 and key.isidentifier():
            return key  # a parameter's name
        shown = self.value(key, depth)
        return shown if shown is key or isinstance(shown, str | int) else _placeholder(key)

    def items(self, items: Collection[Any], depth: int) -> object:
        shown = [
            item if type(item) in _HARMLESS else self.item(item, depth)
            for item in islice(items, self.bounds.items)
        ]
        if self.unchanged(items, shown) and type(items) in (list, tuple, set, frozenset):
            return items
        return tuple(shown) if isinstance(items, tuple) else shown

    def item(self, item: Any, depth: int) -> object:
        """Headers and query parameters often come as a list of (name, value) pairs."""
        is_pair = type(item) in (list, tuple) and len(item) == 2 and type(item[0]) in (str, bytes)
        if not is_pair or self.values_left < 0:
            return self.value(item, depth)
        shown = [self.value(item[0], depth + 1), self.named(item[0], item[1], depth + 1)]
        return item if self.unchanged(item, shown) else type(item)(shown)

    def remember(self, secret: object, depth: int) -> None:
        """Keep every string in a masked value."""
        self.secrets_left -= 1
        if secret is None or isinstance(secret, bool):
            return
        with suppress(Exception):
            self.has_secrets |= not isinstance(secret, Sized) or len(secret) > 0
        if self.secrets_left < 0 or depth > self.bounds.depth:
            return
        with suppress(Exception):
            if isinstance(secret, str | bytes | int | float | Decimal | UUID | datetime.date):
                text = secret.decode(errors="replace") if isinstance(secret, bytes) else str(secret)
                # The last word is the credential in "Bearer abc", which a server may quote alone.
                scheme, _, credential = text.partition(" ")
                self.keep(text, credential if scheme.lower() in ("bearer", "basic", "token") else "")
                self.keep_password(text)
                return
            inner = secret if isinstance(secret, list | tuple | set | frozenset) else _within(secret)
            for value in islice(inner, max(self.secrets_left, 0)):
                self.remember(value, depth + 1)

    def keep_password(self, text: str) -> None:
        if userinfo := USERINFO.search(text, 0, _LONGEST_KNOWN):
            self.remember_found(userinfo[1])

    def remember_found(self, found: str) -> None:
        """Keep a credential from inside a string, and the password alone if it is "user:password"."""
        self.has_secrets |= found != MASK
        password = found.partition(":")[2]
        self.keep(found, unquote(found), password, unquote(password))

    def keep(self, *secrets: str) -> None:
        if len(self.secrets) < self.bounds.secrets:
            self.secrets.update(dict.fromkeys(filter(None, secrets)))

    def unchanged(self, items: Collection[Any], shown: list[object]) -> bool:
        """Tell whether `shown` is all of `items`, untouched. If it is cut short, mark that at its end."""
        if len(shown) < len(items):
            shown.append(self.elided())
            return False
        return all(map(operator.is_, items, shown))

    def elided(self) -> str:
        self.is_complete = False
        return _ELIDED


def _is_signature(value: Mapping[Any, Any]) -> bool:
    match value:
        case {"task": str(), "args": list() | tuple(), "kwargs": dict(), "options": dict()}:
            return True
    return False


def _fields(value: object) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    names = getattr(type(value), "__dataclass_fields__", None)
    return {name: getattr(value, name, None) for name in names} if names else getattr(value, "__dict__", {})


def _within(secret: object) -> Iterator[object]:
    """Its values, and those of its keys that are data rather than the names of fields."""
    for key, value in _fields(secret).items():
        if not (isinstance(key, str) and _FIELD_NAME.fullmatch(key)):
            yield key
        yield value


def _placeholder(value: object) -> str:
    return f"<{type(value).__name__}>"
