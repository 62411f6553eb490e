"""Which job a message belongs to.

A task id is not a job: `replace()` reuses ids, and people send an id again on purpose. So every
publish is stamped with a job id of its own.
"""

import os
import re
import time
import uuid
from typing import NamedTuple, Self

HEADER = "resilient_job"

_STAMP = re.compile(r"([0-9a-f]{32})/(\d{1,9})(/replayed)?")
_NAMESPACE = uuid.UUID("6f0e4b0c-3a51-4c56-9a0e-2f6f1c1d7b42")


class Stamp(NamedTuple):
    """The job that a message may claim.

    A producer's message has generation 0 and creates its job. The ledger's messages have later
    ones, and only the current generation can claim.
    """

    job_id: str
    generation: int = 0
    replayed: bool = False

    def __str__(self) -> str:
        return f"{self.job_id}/{self.generation}{'/replayed' if self.replayed else ''}"

    @classmethod
    def parse(cls, header: object) -> Self | None:
        found = _STAMP.fullmatch(header) if isinstance(header, str) else None
        return found and cls(found[1], int(found[2]), bool(found[3]))


def new_id() -> str:
    """A version 7 UUID in hex. They sort by time, which keeps inserts at one end of the index."""
    noise = os.urandom(9).hex()
    return f"{time.time_ns() // 1_000_000:012x}7{noise[:3]}8{noise[3:]}"


def derived_id(*parts: object) -> str:
    """The same id for the same parts, in any process."""
    return uuid.uuid5(_NAMESPACE, ascii(parts)).hex
