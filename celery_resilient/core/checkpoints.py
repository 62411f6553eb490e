"""A step as the ledger saves it."""

from enum import StrEnum
from typing import NamedTuple


class StepStatus(StrEnum):
    OPEN = "open"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"
    """The body got `Cancelled` here."""


class Checkpoint(NamedTuple):
    """A step as far as it has got."""

    key: str
    kind: str
    position: int
    site: str
    started_at: float
    status: StepStatus = StepStatus.OPEN
    value: str | None = None
    """JSON: the step's value, or a failed step's error type and message."""
    failures: int = 0
    until: float | None = None
