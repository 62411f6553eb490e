"""The values that pass between a workflow's steps and the ledger, and the limits of a workflow."""

from enum import Enum, auto
from typing import NamedTuple

from celery_resilient.core.text import LONGEST_LABEL, digest, storable

MOST_CHILDREN = 100_000
"""In one `step.map`."""
DEEPEST = 20
"""Generations of children below a workflow's first job."""
LARGEST_SIGNAL = 2**20
"""Bytes of JSON."""

CHILD_STEPS = ("call", "map")


class Cancellation(Enum):
    """What the ledger says to a job that is about to begin a step."""

    NONE = auto()
    REQUESTED = auto()
    FENCED = auto()
    """It was cancelled by force, or has another holder."""


class PendingSignal(NamedTuple):
    id: int
    value: str
    """JSON."""


class FanoutOptions(NamedTuple):
    concurrency: int | None
    return_errors: bool
    compensates: bool
    """The step handles a failure or a cancellation, so cancelling its job leaves its children alone."""


class Fanout(NamedTuple):
    """The children of one `step.call` or `step.map`."""

    id: str
    depth: int
    lines: frozenset[str]
    """The ordered lines in which the parent, or one of its ancestors, has the turn."""
    total: int | None
    """None until all of them are made."""
    made: frozenset[int] = frozenset()
    """While `total` is None, the positions that still have a child from before a replay."""

    @property
    def gate(self) -> str:
        return children_gate(self.id)


class ChildFailure(NamedTuple):
    """Why a child did not succeed. The fields are those of `StepFailed`."""

    error_type: str
    message: str
    reason: str
    why: str


def children_gate(fanout_id: str) -> str:
    """The gate at which a parent waits for its children, and at which they wait to be released."""
    return f"children:{digest(fanout_id)}"


def signal_gate(name: str) -> str:
    """The gate at which a job waits for a signal."""
    return f"signal:{digest(name.casefold())}"


def signal_name(given: object) -> str:
    """The name without the spaces around it. Raises `ValueError` if it cannot be a signal's."""
    name = given.strip() if isinstance(given, str) else ""
    if not 0 < len(name) <= LONGEST_LABEL or storable(name) != name:
        raise ValueError(
            f"a signal's name must be text of 1 to {LONGEST_LABEL} characters, not {given!r:.80}"
        )
    return name
