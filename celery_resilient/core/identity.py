"""Which job a message belongs to.

A task id is not a job: `replace()` reuses ids, and people send an id again on purpose. So every
publish carries a job id of its own.
"""

import os
import re
import time
import uuid
from collections import Counter
from typing import NamedTuple, Self

HEADER = "resilient_job"
KEY_HEADER = "resilient_key"
"""The idempotency key of a job that has run already, and whose next attempt goes by the broker."""

_HEADER_VALUE = re.compile(r"([0-9a-f]{32})/(\d{1,9})(/replayed)?")
_NAMESPACE = uuid.UUID("6f0e4b0c-3a51-4c56-9a0e-2f6f1c1d7b42")


class JobRef(NamedTuple):
    """The value of a message's job header."""

    job_id: str
    is_copy: bool = False
    """The message is a copy of a job that the ledger has, as the first release published. It runs nothing."""

    def __str__(self) -> str:
        return f"{self.job_id}/{int(self.is_copy)}"

    @classmethod
    def parse(cls, header: object) -> Self | None:
        found = _HEADER_VALUE.fullmatch(header) if isinstance(header, str) else None
        return found and cls(found[1], bool(int(found[2])))


class SuccessorIds:
    """Gives what a job sends at its end the same job ids each time, so that a repeat doubles nothing."""

    def __init__(self, origin: object) -> None:
        self._origin = origin
        self._sent: Counter[object] | None = None

    def next(self, task_name: str, chord: str | None) -> str:
        self._sent = self._sent or Counter()
        self._sent[task_name, chord] += 1
        return derived_id(self._origin, task_name, chord, self._sent[task_name, chord])


def new_id() -> str:
    """A version 7 UUID in hex. They sort by time, which keeps inserts at one end of the index."""
    noise = os.urandom(9).hex()
    return f"{time.time_ns() // 1_000_000:012x}7{noise[:3]}8{noise[3:]}"


def derived_id(*parts: object) -> str:
    """The same id for the same parts, in any process."""
    return uuid.uuid5(_NAMESPACE, ascii(parts)).hex
