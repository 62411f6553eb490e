"""Hide secrets in text and in task arguments before they are shown or logged.

Every pattern here either is bounded or consumes what it scans, so the time is linear in the input.
"""

import datetime
import json
import operator
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus, unquote
from uuid import UUID

MASK = "********"
ELIDED = "..."

_Span = tuple[int, int]

# Names

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r"pass_?(?:word|wd|phrase|code)|secret(?!ar)|credential|authori[sz]ation|cookie|token(?:_|$)"
    r"|(?:api|access|private|signing|encryption|master|license|ssh|account|subscription|session)_?keys?(?:_|$)"
    r"|(?:api|access|refresh|auth|device)_?tokens|(?:card|cc)_?(?:number|num|no)(?:_|$)|credit_?card"
    r"|security_?code|connection_?string|session_?id|sessid"
    r"|(?:^|_)(?:pwd|pw|cvv|cvc|dsn|jwt|otp|totp|ssn|bearer|creds)(?:_|$)|(?:^|_)(?:auth|pass|pin|signature)$"
)
# A name that ends so is about a secret, or is an error's class, and holds none.
_ABOUT_A_SECRET = re.compile(r"(?<!session)_(?:id|count|type|name|length|limit|at|expiry|error|exception)$")
_SECRET_IN_A_QUERY = frozenset({"key", "sig", "code", "hmac", "sign", "ticket", "session", "appid"})


def looks_secret(name: str) -> bool:
    """Tell whether a parameter, key or header of this name, in any casing, usually holds a secret."""
    return _looks_secret(name[-100:])


@lru_cache(maxsize=4096)
def _looks_secret(name: str) -> bool:
    words = "_".join(_WORD.findall(name)).lower()
    return bool(_SECRET_NAME.search(words)) and not _ABOUT_A_SECRET.search(words)


# Text

# Something that every pattern below needs; most short arguments have none of it.
_SUSPECT = re.compile(r"[:=/%]|--|[\w-]{16}|[Bb](?i:earer|asic) ")
_SHAPES = tuple(
    re.compile(pattern)
    for pattern in (
        r"://([^\s/?#\"<>]+)@",
        # A password with an unescaped "/", "?" or "#", as opposed to a port.
        r"://([^\s/:@\[]{0,128}:(?!\d{1,5}[/?#])[^\s@\"<>]{1,128})@",
        r"(?i:\bbearer) {1,4}(?!(?:token|auth|authentication|realm)\b(?![-.]\w))([\w.~+/=|:-]+)",
        r"(?i:\bbasic) {1,4}(?![A-Z]?[a-z]+\b(?!=(?![\"\w])))([A-Za-z0-9+/]{4,}=*)",
        r"/bot\d{1,20}:([\w-]+)",
        r"/services/T\w{1,20}/B\w{1,20}/(\w+)",
        r"(?s)(-----BEGIN [A-Z ]{0,20}PRIVATE KEY.*?(?:-----END [A-Z ]{0,40}-----|\Z))",
        r"(?<![\w-])(eyJ[\w-]{8,}\.[\w-]+\.[\w.-]*)",
        (
            r"\b((?:[sr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|xapp-|shp(?:at|ss)_)[\w-]{8,}"
            r"|(?:sk-|AIza|pypi-AgE|ya29\.|SG\.)[\w.-]{20,}|(?:hf|npm)_[A-Za-z0-9]{30,}|A[KS]IA[A-Z0-9]{16})"
        ),
    )
)
_TOKEN_PATH = re.compile(r"(?i)(?:hook[\w.:-]{0,64}|/(?:tokens?|reset|invite|verify))(/[^\s\"'?#]*)")
_PATH_TOKEN = re.compile(r"/([\w@=-]{16,})(?![\w@=-]|\.\w)")
_PAIR = re.compile(
    r"(?<![\w-])(?:(?P<flag>--[\w-]{1,64}) (?!-)"
    r"|(?P<name>[\w-]{1,100})\\{0,3}[\"']?\]?[ \t]{0,8}(?:=>|=|:(?!//)|%3[Dd])[ \t]{0,8})"
)
_OPENING = re.compile(r"[bu]?(\\{0,3}[\"'])|(?:[A-Z]\w{0,40})?[(\[{]")
_VALUES = {
    "'": re.compile(r"(?:[^'\\]|\\.?)*", re.DOTALL),
    '"': re.compile(r'(?:[^"\\]|\\.?)*', re.DOTALL),
    "line": re.compile(r"[^\r\n]*"),
    "query": re.compile(r"[^\s&]*"),
    "word": re.compile(r"(?:[^\s&,]|,(?![\"'])|&(?![\w-]{1,64}=))*"),
}
_NESTING = re.compile(r"""'(?:[^'\\]|\\.?)*'?|"(?:[^"\\]|\\.?)*"?|([(\[{])|([)\]}])""", re.DOTALL)
_SHORTEST_SECRET = 3
_SHORTEST_SECRET_INSIDE_A_WORD = 6


def mask_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Mask whatever looks like a credential, and each of `secrets` as it is or escaped.

    Secrets of one or two characters are ignored, and those under six match only as whole words.
    """
    return _cover(text, [*_secret_spans(text), *_literal_spans(text, _forms(secrets))])


def _cover(text: str, spans: Iterable[_Span]) -> str:
    """All spans are found in the untouched text, so that one mask cannot hide the sign of another secret."""
    pieces: list[str] = []
    shown_from = 0
    for start, end in sorted(span for span in spans if span[0] < min(span[1], len(text))):
        if start > shown_from or not pieces:
            pieces += [text[shown_from:start], MASK]
        shown_from = max(shown_from, end)
    return "".join(pieces) + text[shown_from:] if pieces else text


def _secret_spans(text: str) -> list[_Span]:
    if not _SUSPECT.search(text):
        return []
    spans = [match.span(1) for shape in _SHAPES for match in shape.finditer(text)]
    for path in _TOKEN_PATH.finditer(text):
        tokens = _PATH_TOKEN.finditer(text, *path.span(1))
        spans += [token.span(1) for token in tokens if not re.fullmatch(r"[a-z_-]+", token[1])]
    return [*spans, *_pair_spans(text)]


def _pair_spans(text: str) -> Iterator[_Span]:
    scanned: dict[str, int] = {}
    for pair in _PAIR.finditer(text):
        name = pair["flag"] or pair["name"]
        in_query = text.endswith(("?", "&", "&amp;"), 0, pair.start())
        if not (looks_secret(name) or (in_query and name.lower() in _SECRET_IN_A_QUERY)):
            continue
        kind, start = _value_kind(text, pair.end(), name, in_query)
        # Inside an earlier value of its kind, this one is covered already; a rescan would be quadratic.
        if start >= scanned.get(kind, 0):
            scanned[kind] = end = _value_end(text, start, kind)
            closers = "" if kind[-1] in "\"'(" else "\"',;)]}>"
            yield start, start + len(text[start:end].rstrip(closers))


def _value_kind(text: str, start: int, name: str, in_query: bool) -> tuple[str, int]:
    """Return what ends the value (its quote, a bracket, the line, the word) and where it starts."""
    if opening := _OPENING.match(text, start):
        return (opening[1], opening.end()) if opening[1] else ("(", start)
    if in_query:
        return "query", start
    return "line" if name.lower().endswith(("authorization", "cookie", "phrase")) else "word", start


def _value_end(text: str, start: int, kind: str) -> int:
    if kind == "(":
        return _closing_bracket(text, start)
    if kind in _VALUES and (value := _VALUES[kind].match(text, start)):
        return value.end()
    # An escaped quote, as in JSON inside a string; with more backslashes it is part of the value.
    closing = re.compile(r"(?<!\\)" + re.escape(kind)).search(text, start)
    return closing.start() if closing else len(text)


def _closing_bracket(text: str, start: int) -> int:
    depth = 0
    for token in _NESTING.finditer(text, start):
        depth += bool(token[1]) - bool(token[2])
        if token[2] and depth == 0:
            return token.end()
    return len(text)


def _forms(secrets: Iterable[str]) -> set[str]:
    forms = set()
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            raw = secret.encode(errors="backslashreplace")
            forms |= {secret, repr(secret)[1:-1], repr(raw)[2:-1], json.dumps(secret)[1:-1]}
            # The first is its repr inside a longer string that has both kinds of quote.
            forms |= {repr('"' + secret)[2:-1], quote(raw), quote(raw, safe=""), quote_plus(raw)}
    return forms


def _literal_spans(text: str, forms: Iterable[str]) -> Iterator[_Span]:
    for form in forms:
        start = text.find(form)
        while start >= 0:
            end = start + len(form)
            in_a_word = text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()
            if len(form) >= _SHORTEST_SECRET_INSIDE_A_WORD or not in_a_word:
                yield start, end
            start = text.find(form, end)


# Arguments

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
        shown = _Masker(sensitive, _forms(secret[:_LONGEST_STRING] for secret in secrets)).call(
            args, kwargs, names
        )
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
        return (args if _unchanged(args, shown) else tuple(shown)), self.mapping(
            kwargs, 0
        ) if kwargs else kwargs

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
            return ELIDED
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
        spans = _secret_spans(seen)
        for start, end in spans:
            self.remember_found(seen[start:end])
        if self.known:
            spans += _literal_spans(seen, self.known)
        if len(text) <= room:
            return _cover(text, spans) if spans else text
        # A word cut short could be the start of a credential that is no longer recognised as one.
        return _cover(text[: text.rfind(" ", 0, room) + 1], spans) + ELIDED

    def mapping(self, mapping: Mapping[Any, Any], depth: int) -> object:
        shown, same = {}, type(mapping) is dict and len(mapping) <= _MOST_ITEMS
        for key, value in islice(mapping.items(), _MOST_ITEMS):
            shown_key, shown_value = self.key(key, depth), self.named(key, value, depth)
            same = same and shown_key is key and shown_value is value
            shown[shown_key] = shown_value
        if len(mapping) > _MOST_ITEMS:
            shown[ELIDED] = ELIDED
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
        if userinfo := _SHAPES[0].search(text, 0, _LONGEST_STRING):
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
        shown.append(ELIDED)
        return False
    return all(map(operator.is_, items, shown))


def _fields(value: object) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    names = getattr(type(value), "__dataclass_fields__", None)
    return {name: getattr(value, name, None) for name in names} if names else getattr(value, "__dict__", {})


def _placeholder(value: object) -> str:
    return f"<{type(value).__name__}>"
