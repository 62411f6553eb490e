"""Encryption of the payloads that the ledger stores.

An encrypted value is "enc:", the id of its key, ":" and a Fernet token, as bytes or as text. With no keys,
`encrypt` returns what it was given. `decrypt` does so for any value that was stored in the clear.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import overload

from cryptography.fernet import Fernet, InvalidToken

PREFIX = "enc:"
_ID_LENGTH = 8
HEAD_LENGTH = len(PREFIX) + _ID_LENGTH + 1
_FERNET_OVERHEAD = 73
"""Version, time, IV, the most padding, and the HMAC."""

_read_keys: list[Callable[[], Sequence[str]]] = [tuple]


class MissingKey(Exception):
    """A value was encrypted with a key that this process does not have."""

    def __init__(self, key_id: str) -> None:
        super().__init__(key_id)
        self.key_id = key_id

    def __str__(self) -> str:
        return f"encrypted with key {self.key_id}, which CELERY_RESILIENT_ENCRYPTION_KEYS lacks here"


def configure(read_keys: Callable[[], Sequence[str]]) -> None:
    """Say where the keys come from. They are read at the next use. The first encrypts, and all decrypt."""
    _read_keys[0] = read_keys
    _keys.cache_clear()


def key_ids() -> tuple[str, ...]:
    """The ids of this process's keys, the one that encrypts first. An id gives nothing of its key away."""
    return tuple(_keys())


@overload
def encrypt(value: bytes) -> bytes: ...
@overload
def encrypt(value: str) -> str: ...
@overload
def encrypt(value: None) -> None: ...
def encrypt(value: bytes | str | None) -> bytes | str | None:
    """The value as it is to be stored. None and empty values stay as they are."""
    if not (value and (keys := _keys())):
        return value
    key_id, key = next(iter(keys.items()))
    plain = value.encode(errors="surrogatepass") if isinstance(value, str) else value
    stored = f"{PREFIX}{key_id}:".encode() + key.encrypt(plain)
    return stored.decode() if isinstance(value, str) else stored


@overload
def decrypt(stored: bytes | memoryview) -> bytes: ...
@overload
def decrypt(stored: str) -> str: ...
@overload
def decrypt(stored: None) -> None: ...
def decrypt(stored: bytes | memoryview | str | None) -> bytes | str | None:
    """The value that was stored. Raises `MissingKey`, or `ValueError` if it has been altered."""
    stored = bytes(stored) if isinstance(stored, memoryview) else stored
    if stored is None or (key_id := key_id_of(stored)) is None:
        return stored
    if (key := _keys().get(key_id)) is None:
        raise MissingKey(key_id)
    try:
        plain = key.decrypt(stored[HEAD_LENGTH:])
    except InvalidToken:
        raise ValueError(f"a value that was encrypted with key {key_id} is damaged") from None
    return plain.decode(errors="surrogatepass") if isinstance(stored, str) else plain


def readable(stored: str) -> str:
    """The text for a person to read, or the reason why it cannot be read."""
    try:
        return decrypt(stored)
    except (MissingKey, ValueError) as error:
        return f"({error})"


def key_id_of(stored: bytes | memoryview | str | None) -> str | None:
    """The id of the key that a value was encrypted with. None if it is in the clear."""
    head = stored[:HEAD_LENGTH] if stored else ""
    head = head if isinstance(head, str) else bytes(head).decode("latin-1")
    return head[len(PREFIX) : -1] if head.startswith(PREFIX) and head[HEAD_LENGTH - 1 :] == ":" else None


def missing_key_of(stored: bytes | memoryview | str | None) -> str | None:
    """The id of the key that is needed to read a value, if this process lacks it."""
    key_id = key_id_of(stored)
    return None if key_id is None or key_id in _keys() else key_id


def room_in(capacity: int) -> int:
    """The size of the largest value whose stored form takes no more than `capacity` bytes."""
    return (capacity - HEAD_LENGTH) // 4 * 3 - _FERNET_OVERHEAD if _keys() else capacity


@cache
def _keys() -> dict[str, Fernet]:
    return {hashlib.sha256(key.encode()).hexdigest()[:_ID_LENGTH]: Fernet(key) for key in _read_keys[0]()}
