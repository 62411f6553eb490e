"""What the ledger does, subject by subject."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from celery_resilient.core.decision import Cause
from celery_resilient.core.message import Message
from celery_resilient.core.records import (
    Admission,
    Agenda,
    AttemptRecord,
    Checkpoint,
    Death,
    Finished,
    Interruption,
    Job,
    Labels,
    Outcome,
    Outgoing,
    Parcel,
    Stray,
    Ticket,
)
from celery_resilient.policy import Policy


class Storage(Protocol):
    def verify(self) -> None:
        """Raise `ImproperlyConfigured` unless the ledger is migrated."""

    def lease(self) -> float:
        """Seconds without a heartbeat after which a worker counts as dead."""

    def joined(self) -> AbstractContextManager[object]:
        """Make the calls in the block part of the caller's transaction, if it has one."""

    def atomic(self) -> AbstractContextManager[object]:
        """A transaction or savepoint on the caller's connection to the ledger's database."""

    def capacity(self) -> int:
        """The most bytes that one stored value may have. It is asked of the database once."""

    def rest(self) -> None:
        """Close the connections that are not in use."""

    def open_transactions(self) -> list[str]:
        """The aliases on which this thread is inside a transaction."""

    def alias(self) -> str:
        """The database that holds the ledger."""


class Intake(Protocol):
    """How jobs enter the ledger, and how a worker takes one."""

    def claim(self, ticket: Ticket, job: Job, message: Message) -> Job | None:
        """Take the job, creating it as `job` if the message is a producer's. None for a duplicate."""

    def park(self, parcels: Sequence[Parcel]) -> None:
        """Store jobs to be published when they are due. One that is stored already is left alone."""

    def back_up(self, parcels: Sequence[Parcel]) -> None:
        """Store jobs whose messages a worker still holds. They go out again only if unclaimed when due."""

    def relabel(self, job: Job) -> None:
        """Store the labels of a claimed job."""

    def claimed(self, tickets: Sequence[Ticket]) -> set[str]:
        """The tokens of those of one worker's tickets that hold their jobs."""


class Jobs(Protocol):
    """What a job's holder writes. A method that returns False was fenced off: the job is no longer ours.

    A `checkpoint` commits together with the rest.
    """

    def wait(
        self,
        job: Job,
        entry: AttemptRecord,
        message: Message | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> bool:
        """Let go of the job until `entry.until`, with a new message if one is given."""

    def again(self, job: Job, entry: AttemptRecord, checkpoint: Checkpoint | None = None) -> bool:
        """Record an attempt and keep the job."""

    def conclude(self, job: Job, outcome: Outcome) -> bool:
        """Commit an outcome that needs no letter, before Celery is told."""

    def bury(self, job: Job, entry: AttemptRecord, death: Death) -> bool:
        """Commit the job's death and open its letter, before Celery is told."""

    def finish(self, finished: Sequence[Finished]) -> None:
        """Mark outcomes as told."""

    def release(self, token: str, interruption: Interruption, *, unless_locked: bool = False) -> bool:
        """Take a job from a holder that has stopped, and make it due. A frozen one may hold its lock."""


class Steps(Protocol):
    def load(self, job: Job) -> list[Checkpoint]: ...

    def save(self, job: Job, checkpoint: Checkpoint, policy: Policy | None = None) -> bool:
        """Write the checkpoint unless fenced off. Its success counts for the breaker of `policy`."""


class Gates(Protocol):
    """Pauses and breakers. `policy` is the job's, or that of the step it is at."""

    def obstacle(self, labels: Labels, policy: Policy) -> Cause | None:
        """What seems to be in the way, by the controls as last read. It makes no query."""

    def admit(self, job: Job, policy: Policy, entry: AttemptRecord, deadline: float | None) -> Admission:
        """Hold the job, until its deadline at most, if the obstacle that `entry` names is still there."""

    def failed(self, job: Job, policy: Policy) -> bool:
        """Count a transient failure or a timeout, and say whether the job was the probe."""

    def passed(self, job: Job, policy: Policy) -> None:
        """The probe succeeded."""


class Timers(Protocol):
    """Waiting jobs, and the ledger's own upkeep."""

    def agenda(self, app: str) -> Agenda: ...

    def take(self, lane: str) -> list[Outgoing]:
        """Mark as queued the lane's due jobs that may go out now. The caller publishes them."""

    def put_back(self, unsent: Sequence[Outgoing]) -> None:
        """Make jobs due again that the broker did not take."""

    def attend(self, duty: str) -> None:
        """Do one bounded round of a duty that the agenda says is due."""

    def welcome(self, app: str, tasks: Collection[str], queues: Collection[str]) -> None:
        """Replay the last hour's `unregistered` letters that a worker of these tasks and queues can run."""


class Fleet(Protocol):
    """Which workers live, by the database's clock."""

    def beat(self, worker: str, app: str, hostname: str, slots: int) -> None:
        """Renew the worker's lease, on a connection that nothing else can keep busy."""

    def strays(self, worker: str, app: str, *, of_the_dead: bool) -> list[Stray]: ...

    def expired(self, app: str) -> list[str]:
        """The workers whose leases have run out."""

    def forget(self, workers: Collection[str]) -> None: ...

    def count(self, tallies: Mapping[tuple[str, str], int]) -> None:
        """Add to this minute's counts, keyed by policy and column."""


class Controls(Protocol):
    """What people have changed in the admin, as this process last read it."""

    def refresh(self, revision: int | None = None) -> None:
        """Catch up with `revision`, or with the last second. The last good values outlive an outage."""

    def effective(self, policy: Policy) -> Policy:
        """The code's policy with its override on top. It makes no query."""

    def reset(self) -> None:
        """Forget all that was read, as a test must when its database is rolled back."""

    def declare(self, policies: Mapping[Policy, Collection[str]]) -> None:
        """List the code's policies in the admin, each with the names of its tasks."""


class Revocations(Protocol):
    def revoke(self, app: str, task_ids: Collection[str]) -> None:
        """Cancel the jobs that wait, and keep those that run from having another attempt."""

    def revoke_stamped(self, app: str, stamps: Mapping[str, Sequence[Any]]) -> None: ...

    def cancelled(self, token: str) -> None:
        """Cancel a claimed job whose revocation Celery has announced by itself."""

    def untold(self, app: str) -> AbstractContextManager[list[tuple[Labels, Message]]]:
        """Some cancelled jobs for the block to tell Celery of. They count as told when it ends."""


class Chords(Protocol):
    """Which members each chord has counted."""

    def note(self, group_id: str, task_id: str, job_id: str, roll: str | None) -> tuple[bool, str | None]:
        """Record a member's return, with the chord's `roll` if it failed.

        Return whether the chord has counted this member before, and the roll of its earlier failure.
        """

    def round(self, group_id: str) -> str:
        """A value that differs when the same chord is sent a second time."""
