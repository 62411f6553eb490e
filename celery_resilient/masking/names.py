"""The names under which secrets are usually kept."""

import re
from functools import lru_cache

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r"pass_?(?:word|wd|phrase|code)|secret(?!ar)|credential|authori[sz]ation|cookie|token(?:_|$)"
    r"|(?:api|access|private|signing|encryption|master|license|ssh|account|subscription|session)_?keys?(?:_|$)"
    r"|(?:auth|recovery|backup|verification|verify|reset|confirmation|access|login|activation|invite"
    r"|invitation|mfa|sms|pin|one_time)_?codes?$"
    r"|(?:api|access|refresh|auth|device)_?tokens|(?:card|cc)_?(?:number|num|no)(?:_|$)|credit_?card"
    r"|security_?code|connection_?string|session_?id|sessid"
    r"|(?:^|_)(?:pwd|pw|cvv|cvc|dsn|jwt|otp|totp|ssn|bearer|creds)(?:_|$)|(?:^|_)(?:auth|pass|pin|signature)$"
)
# A name that ends so is about a secret, or is an error's class, and holds none.
_ABOUT_A_SECRET = re.compile(r"(?<!session)_(?:id|count|type|name|length|limit|at|expiry|error|exception)$")
# Any other kind of key is taken for a credential, since the vendors cannot be listed. So are other tokens.
_NO_CREDENTIAL = re.compile(
    r"(?:^|_)(?:(?:idempotency|idem|cache|primary|foreign|natural|unique|sort|order|partition|shard|routing"
    r"|binding|object|s|file|blob|storage|image|public|publishable|lookup|dedup|dedupe|lock|group|row|hash"
    r"|range|index|step|job|task|event|message|issue|project|template|translation|content|config|setting"
    r"|field|flag|feature|redis)_keys?"
    r"|(?:max|min|num|n|total|input|output|prompt|completion|cached|reasoning|new|used)_tokens)$"
)
SECRET_IN_A_QUERY = frozenset({"key", "sig", "code", "hmac", "sign", "ticket", "session", "appid"})


def looks_secret(name: str) -> bool:
    """Tell whether a parameter, key or header of this name, in any casing, usually holds a secret."""
    return _looks_secret(name[-100:])


@lru_cache(maxsize=4096)
def _looks_secret(name: str) -> bool:
    words = "_".join(_WORD.findall(name)).lower()
    if words.endswith(("_key", "_keys", "tokens")) and not _NO_CREDENTIAL.search(words):
        return True
    return bool(_SECRET_NAME.search(words)) and not _ABOUT_A_SECRET.search(words)
