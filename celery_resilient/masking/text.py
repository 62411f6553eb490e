"""Find and cover the secrets in a text.

Every pattern here either is bounded or consumes what it scans, so the time is linear in the input.
"""

import json
import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote, quote_plus

from celery_resilient.masking.names import SECRET_IN_A_QUERY, looks_secret

MASK = "********"

Span = tuple[int, int]

USERINFO = re.compile(r"://([^\s/?#\"<>]+)@")
"""The "user:password" of a URL."""

# Something that every pattern below needs; most short arguments have none of it.
_SUSPECT = re.compile(r"[:=/%]|--|[\w-]{16}|[Bb](?i:earer|asic) ")
_SHAPES = tuple(
    re.compile(pattern)
    for pattern in (
        USERINFO,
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
_TOKEN = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w.+/=~-]{16,}", re.ASCII)
# A UUID, an id with a vendor's prefix as in "ch_3Nx", or a file's path.
_IDENTIFIER = re.compile(
    r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|(?!tok_|key_|sec_|pat_|sk_)[a-z]{2,5}_[A-Za-z\d]+|.*\.[a-z]{2,4}"
)
_SHORTEST_SECRET = 3
_SHORTEST_SECRET_INSIDE_A_WORD = 6


def mask_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Mask whatever looks like a credential, and each of `secrets` as it is or escaped.

    Secrets of one or two characters are ignored, and those under six match only as whole words.
    """
    return cover(text, [*secret_spans(text), *literal_spans(text, forms_of(secrets))])


def mask_result(text: str) -> str:
    """Mask the repr of a task's result, which may be a token and nothing else."""
    return MASK if looks_like_token(text.strip("'")) else mask_text(text)


def looks_like_token(text: str) -> bool:
    """Tell whether a whole text is one long run of letters and digits that is no usual kind of identifier."""
    return bool(_TOKEN.fullmatch(text)) and not _IDENTIFIER.fullmatch(text)


def cover(text: str, spans: Iterable[Span]) -> str:
    """Mask the spans. All are found in the untouched text, so one mask cannot hide another secret's sign."""
    pieces: list[str] = []
    shown_from = 0
    for start, end in sorted(span for span in spans if span[0] < min(span[1], len(text))):
        if start > shown_from or not pieces:
            pieces += [text[shown_from:start], MASK]
        shown_from = max(shown_from, end)
    return "".join(pieces) + text[shown_from:] if pieces else text


def secret_spans(text: str) -> list[Span]:
    if not _SUSPECT.search(text):
        return []
    spans = [match.span(1) for shape in _SHAPES for match in shape.finditer(text)]
    for path in _TOKEN_PATH.finditer(text):
        tokens = _PATH_TOKEN.finditer(text, *path.span(1))
        spans += [token.span(1) for token in tokens if not re.fullmatch(r"[a-z_-]+", token[1])]
    return [*spans, *_pair_spans(text)]


def _pair_spans(text: str) -> Iterator[Span]:
    scanned: dict[str, int] = {}
    for pair in _PAIR.finditer(text):
        name = pair["flag"] or pair["name"]
        in_query = text.endswith(("?", "&", "&amp;"), 0, pair.start())
        if not (looks_secret(name) or (in_query and name.lower() in SECRET_IN_A_QUERY)):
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
    has_spaces = name.lower().endswith(("authorization", "cookie", "phrase"))
    return ("line" if has_spaces else "word"), start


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


def forms_of(secrets: Iterable[str]) -> set[str]:
    """Each secret as it is, and as a repr, JSON or a URL would escape it."""
    forms = set()
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            raw = secret.encode(errors="backslashreplace")
            forms |= {secret, repr(secret)[1:-1], repr(raw)[2:-1], json.dumps(secret)[1:-1]}
            # The first is its repr inside a longer string that has both kinds of quote.
            forms |= {repr('"' + secret)[2:-1], quote(raw), quote(raw, safe=""), quote_plus(raw)}
    return forms


def literal_spans(text: str, forms: Iterable[str]) -> Iterator[Span]:
    for form in forms:
        start = text.find(form)
        while start >= 0:
            end = start + len(form)
            in_a_word = text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()
            if len(form) >= _SHORTEST_SECRET_INSIDE_A_WORD or not in_a_word:
                yield start, end
            start = text.find(form, end)
