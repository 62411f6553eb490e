"""The masking rules of version 0.1, as part of the stored form of its keys.

They protect nothing, and must not follow `celery_resilient.masking`, which is free to change.
"""

import re
from collections.abc import Iterable, Iterator

_MASK = "********"

_Span = tuple[int, int]

_USERINFO = re.compile(r"://([^\s/?#\"<>]+)@")

_SUSPECT = re.compile(r"[:=/%]|--|[\w-]{16}|[Bb](?i:earer|asic) ")
_SHAPES = tuple(
    re.compile(pattern)
    for pattern in (
        _USERINFO,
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
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r"pass_?(?:word|wd|phrase|code)|secret(?!ar)|credential|authori[sz]ation|cookie|token(?:_|$)"
    r"|(?:api|access|private|signing|encryption|master|license|ssh|account|subscription|session)_?keys?(?:_|$)"
    r"|(?:api|access|refresh|auth|device)_?tokens|(?:card|cc)_?(?:number|num|no)(?:_|$)|credit_?card"
    r"|security_?code|connection_?string|session_?id|sessid"
    r"|(?:^|_)(?:pwd|pw|cvv|cvc|dsn|jwt|otp|totp|ssn|bearer|creds)(?:_|$)|(?:^|_)(?:auth|pass|pin|signature)$"
)
_ABOUT_A_SECRET = re.compile(r"(?<!session)_(?:id|count|type|name|length|limit|at|expiry|error|exception)$")
_SECRET_IN_A_QUERY = frozenset({"key", "sig", "code", "hmac", "sign", "ticket", "session", "appid"})


def mask_text(text: str) -> str:
    return _cover(text, _secret_spans(text))


def _looks_secret(name: str) -> bool:
    words = "_".join(_WORD.findall(name[-100:])).lower()
    return bool(_SECRET_NAME.search(words)) and not _ABOUT_A_SECRET.search(words)


def _cover(text: str, spans: Iterable[_Span]) -> str:
    pieces: list[str] = []
    shown_from = 0
    for start, end in sorted(span for span in spans if span[0] < min(span[1], len(text))):
        if start > shown_from or not pieces:
            pieces += [text[shown_from:start], _MASK]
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
        if not (_looks_secret(name) or (in_query and name.lower() in _SECRET_IN_A_QUERY)):
            continue
        kind, start = _value_kind(text, pair.end(), name, in_query)
        if start >= scanned.get(kind, 0):
            scanned[kind] = end = _value_end(text, start, kind)
            closers = "" if kind[-1] in "\"'(" else "\"',;)]}>"
            yield start, start + len(text[start:end].rstrip(closers))


def _value_kind(text: str, start: int, name: str, in_query: bool) -> tuple[str, int]:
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
    closing = re.compile(r"(?<!\\)" + re.escape(kind)).search(text, start)
    return closing.start() if closing else len(text)


def _closing_bracket(text: str, start: int) -> int:
    depth = 0
    for token in _NESTING.finditer(text, start):
        depth += bool(token[1]) - bool(token[2])
        if token[2] and depth == 0:
            return token.end()
    return len(text)
