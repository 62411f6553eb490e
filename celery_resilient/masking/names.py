"""The names under which secrets are usually kept."""

import re
from functools import lru_cache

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
SECRET_IN_A_QUERY = frozenset({"key", "sig", "code", "hmac", "sign", "ticket", "session", "appid"})


def looks_secret(name: str) -> bool:
    """Tell whether a parameter, key or header of this name, in any casing, usually holds a secret."""
    return _looks_secret(name[-100:])


@lru_cache(maxsize=4096)
def _looks_secret(name: str) -> bool:
    words = "_".join(_WORD.findall(name)).lower()
    return bool(_SECRET_NAME.search(words)) and not _ABOUT_A_SECRET.search(words)
