"""What the ledger does for signals, children and cancelling.

A write that returns False or None was fenced off.
"""

from collections.abc import Sequence
from typing import Protocol

from celery_resilient.core.checkpoints import Checkpoint
from celery_resilient.core.records import AttemptRecord, Job, NewJob
from celery_resilient.core.workflows import Cancellation, ChildFailure, Fanout, FanoutOptions, PendingSignal


class Signals(Protocol):
    def first_pending(self, job: Job, gate: str) -> PendingSignal | None:
        """The job's oldest signal for that gate which no step has received."""

    def receive(self, job: Job, signal_id: int, checkpoint: Checkpoint) -> bool:
        """Save the checkpoint, and in the same commit mark the signal as received by it."""


class Children(Protocol):
    def begin(self, job: Job, checkpoint: Checkpoint, options: FanoutOptions) -> Fanout | None:
        """Save the open step, and find or start its set of children. One that is half made is emptied."""

    def add(self, job: Job, children: Sequence[NewJob]) -> bool:
        """Store children, held so that none starts before `join`."""

    def join(
        self, job: Job, fanout_id: str, total: int, *, cancel: bool
    ) -> tuple[bool, dict[int, ChildFailure]] | None:
        """Let the children run, or cancel them. Say whether they have ended and, if so, which failed."""

    def results(self, fanout_id: str, after: int) -> list[tuple[int, bytes]]:
        """A page of the children's stored results, with their numbers, from the first beyond `after`."""


class Workflows(Protocol):
    def hold(self, job: Job, record: AttemptRecord, checkpoint: Checkpoint, gate: str) -> bool:
        """Give the job up until its signal comes or its children end, or until `record.until` at most."""

    def note_failure(self, parent_id: str) -> None:
        """Keep the siblings of a child that has just failed from starting."""


class Cancelling(Protocol):
    def of(self, job: Job) -> Cancellation:
        """Whether the job may begin another step. One that was cancelled by force ends here."""

    def preceded_last_step(self, job: Job) -> bool:
        """Whether the job was cancelled before its last checkpoint, so that no later step can have begun."""

    def end(self, job: Job, *, compensated: bool) -> None:
        """End a job as cancelled. A replay goes back to being an open letter, unless it has `compensated`."""
