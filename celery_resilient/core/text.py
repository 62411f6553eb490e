"""Make any text fit to store: no NUL, no lone surrogate, and a bounded length."""

import hashlib

LONGEST_LABEL = 200


def storable(text: str) -> str:
    """Spell out the characters that a database refuses."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def capped(text: str, limit: int) -> str:
    """Keep the start and the end of a long text."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [...] {text[-(limit // 2 - 7) :]}"


def label(value: object) -> str:
    """Fit a name, id or key into an indexed column. Different values stay different."""
    text = storable(str(value))
    if len(text) <= LONGEST_LABEL:
        return text
    return f"{text[: LONGEST_LABEL - 17]}~{digest(text)}"


def hidden(text: str) -> str:
    """A label that stands for one that was made from a secret. Equal texts give equal labels."""
    return f"hidden-{digest(text)}"


def digest(*parts: str) -> str:
    """Sixteen hex digits that stand for the parts, whatever a database's collation makes of case."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()
