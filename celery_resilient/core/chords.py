"""The values that pass between a chord's members and the ledger."""

from typing import NamedTuple


class ChordMember(NamedTuple):
    """A task in a chord's header."""

    group_id: str
    task_id: str
    job_id: str
    """The job that reports for it: its own, or one whose failure means that it will not run."""


class ChordReturn(NamedTuple):
    """What a member has given its chord."""

    task_id: str
    position: int | None
    value: bytes | None
    """The serialised result, or None if it failed."""
