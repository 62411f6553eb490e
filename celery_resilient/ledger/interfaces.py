"""What the ledger does, subject by subject."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from celery_resilient.core.breaker import Admission
from celery_resilient.core.checkpoints import Checkpoint
from celery_resilient.core.chords import ChordMember, ChordReturn
from celery_resilient.core.decision import Cause
from celery_resilient.core.fleet import OrphanedJob, WorkerInfo
from celery_resilient.core.lanes import Agenda, Demand, Lane
from celery_resilient.core.records import (
    AttemptRecord,
    Claim,
    Death,
    Finished,
    Interruption,
    Job,
    Labels,
    NewJob,
    Outcome,
    ProgressReport,
)
from celery_resilient.core.states import State
from celery_resilient.policy import Policy


class Storage(Protocol):
    def is_configured(self) -> bool:
        """Whether the project's settings give the ledger a database at all."""

    def verify(self) -> None:
        """Raise `ImproperlyConfigured` unless the database is supported and migrated."""

    def lease(self) -> float:
        """Seconds without a heartbeat after which a worker counts as dead."""

    def use_own_connections(self) -> None:
        """From now on, work on connections of the ledger's own, as a worker does."""

    def has_own_connections(self) -> bool:
        """Whether this process works on them, so that any thread may call the ledger."""

    def joined(self) -> AbstractContextManager[object]:
        """Make the calls in the block on the caller's connection, and so in its transaction."""

    def atomic(self) -> AbstractContextManager[object]:
        """A transaction or savepoint on the caller's connection to the ledger's database."""

    def transaction(self) -> AbstractContextManager[object]:
        """Make the calls in the block one commit, on whichever connection the ledger works."""

    def fits(self, size: int) -> bool:
        """Whether the database can store a value of that many bytes."""

    def capacity(self) -> int:
        """The most bytes that one stored value may have."""

    def close_idle(self) -> None:
        """Close the ledger's own connections that are not in use."""

    def open_transactions(self) -> list[str]:
        """The aliases on which this thread is inside a transaction."""

    def alias(self) -> str:
        """The database that holds the ledger."""


class Jobs(Protocol):
    """The transitions of `core.states` that senders and workers make.

    A method that returns False was fenced off: the job was cancelled, or has another holder.
    """

    def insert(self, jobs: Sequence[NewJob]) -> None: ...

    def unclaim(self, jobs: Sequence[Job]) -> set[str]: ...

    def start(self, job: Job) -> bool: ...

    def start_unlocked(self, jobs: Sequence[Job]) -> bool: ...

    def record_attempt(
        self, job: Job, record: AttemptRecord, checkpoint: Checkpoint | None = None
    ) -> bool: ...

    def reschedule(
        self,
        job: Job,
        record: AttemptRecord,
        checkpoint: Checkpoint | None = None,
        message: bytes | None = None,
    ) -> bool: ...

    def record_outcome(
        self, job: Job, outcome: Outcome, record: AttemptRecord | None = None, death: Death | None = None
    ) -> bool: ...

    def finish(self, finished: Sequence[Finished], *, skip_locked: bool = False) -> set[str]: ...

    def rescue(self, job_id: str, token: str, interruption: Interruption) -> bool: ...


class Queue(Protocol):
    """Taking jobs from their lanes, and the writes to a job that do not change its state."""

    def claim(
        self, lane: Lane, worker: str, most: int, since: float, policy: Policy
    ) -> tuple[list[Claim], float]:
        """Claim the lane's jobs that fell due from `since` on, as far as gates allow.

        Also return the `due_at` from which to go on. It is infinite when the lane has no more jobs.
        """

    def relabel(self, job: Job) -> None:
        """Store the labels of a job that this process holds."""

    def report(self, job: Job, report: ProgressReport) -> None:
        """Store the progress of a job that this process holds. It takes no lock on the job."""

    def renew_inline(self, job: Job, until: float) -> bool:
        """Put off the time at which a worker takes over a job that runs in its caller."""

    def stored_as_others(self, jobs: Sequence[Job]) -> list[Job]:
        """Those of the jobs whose ids the ledger has for jobs with other idempotency keys."""


class UniqueJobs(Protocol):
    """Unique and debounced jobs. Each call is a transaction of its own, and never part of a caller's."""

    def add(self, new: NewJob) -> str:
        """Store the job unless another one stands for it, and return the task id of the job that stands."""

    def merge(self, jobs: Sequence[Job]) -> None:
        """Cancel those of the committed jobs for which another one stands."""

    def admit(self, job: Job) -> bool:
        """Let a claimed job start. False if it is a duplicate, was put off, or must wait for its twin."""


class Flow(Protocol):
    """Limits, tenants' turns and order."""

    def claim(self, lane: Lane, worker: str, demand: Demand, policy: Policy) -> tuple[list[Claim], float]:
        """Claim those of the lane's due jobs that may start.

        Also return the time at which it may have more. That is infinite if only a job's end can free any.
        """

    def renew(self, job: Job) -> bool:
        """Count again the start of a job that has outlasted its permit. False if a rate has no room."""

    def refund(self, jobs: Sequence[Job]) -> None:
        """Take back the permits of jobs that will not start."""

    def stale(self, lane: Lane, grouping: str, most: int) -> list[Claim]:
        """Read the lane's first jobs, unclaimed. For the state HELD, read the task's that lack `grouping`."""

    def regroup(self, state: State, labels: dict[str, Labels]) -> int:
        """Store new labels for those of the jobs, given by id, that are still in `state`, and count them."""


class Steps(Protocol):
    def load(self, job: Job) -> list[Checkpoint]: ...

    def save(self, job: Job, checkpoint: Checkpoint, policy: Policy | None = None) -> bool:
        """Write the checkpoint unless fenced off. Its success counts for the breaker of `policy`."""


class Gates(Protocol):
    """Pauses and breakers. `policy` is the job's, or that of the step it is at."""

    def obstacle(self, labels: Labels, policy: Policy) -> Cause | None:
        """What seems to be in the way, by the controls as last read. It makes no query."""

    def admit(self, job: Job, policy: Policy, record: AttemptRecord, deadline: float | None) -> Admission:
        """Hold the job, until its deadline at most, if an obstacle is still there."""

    def failed(self, job: Job, policy: Policy) -> bool:
        """Count a transient failure or a timeout, and say whether the job was the probe."""

    def passed(self, job: Job, policy: Policy) -> None:
        """The probe succeeded."""


class Maintenance(Protocol):
    def agenda(self) -> Agenda: ...

    def perform(self, duty: str) -> bool:
        """Do one bounded round of a duty that the agenda says is due, and say whether jobs may have moved."""

    def replay_unregistered(self, app: str, tasks: Collection[str], queues: Collection[str]) -> None:
        """Replay the last hour's `unregistered` letters that a worker of these tasks and queues can run."""


class Fleet(Protocol):
    """Which workers live, by the database's clock."""

    def register(self, worker: WorkerInfo) -> None:
        """Store what the worker serves, and start its lease."""

    def beat(self, worker: str, active_at: float) -> bool:
        """Renew the lease, on a connection that nothing else can keep busy. False if it has no row."""

    def served_queues(self) -> set[tuple[str, str]]:
        """Each app and queue that a worker with this package has ever served."""

    def live_tasks(self, app: str, queue: str) -> set[str]:
        """The tasks that the queue's live workers have."""

    def orphans(self, worker: str, *, of_the_dead: bool) -> list[OrphanedJob]:
        """The jobs that are on this worker and, if asked for, on workers whose leases have run out."""

    def expired(self, app: str) -> list[str]:
        """The workers whose leases have run out."""

    def forget(self, workers: Collection[str]) -> None: ...

    def count(self, outcomes: Mapping[tuple[str, str], int]) -> None:
        """Add to this minute's counts, keyed by policy and column."""


class Controls(Protocol):
    """What people have changed in the admin, as this process last read it."""

    def refresh(self, revision: int | None = None) -> bool:
        """Catch up with `revision`, or with the last second, and say whether that took a query.

        The last good values outlive an outage.
        """

    def effective(self, policy: Policy) -> Policy:
        """The code's policy with its override on top. It makes no query."""

    def reset(self) -> None:
        """Forget all that was read, as a test must when its database is rolled back."""

    def declare(self, policies: Mapping[Policy, Collection[str]]) -> None:
        """List the code's policies in the admin, each with the names of its tasks."""


class Revocations(Protocol):
    def revoke(self, app: str, task_ids: Collection[str]) -> bool:
        """Cancel the jobs that wait, and keep those that run from having another attempt.

        False if a job was locked by another transaction, so that the call must be repeated.
        """

    def revoke_stamped(self, app: str, stamps: Mapping[str, Sequence[Any]]) -> bool: ...

    def purge(self, app: str, queues: Collection[str]) -> tuple[int, int]:
        """Cancel the queues' queued jobs. Return their number, and how many others still wait there."""

    def revoke_claimed(self, job: Job) -> None:
        """Cancel a claimed job whose revocation Celery has announced by itself."""

    def unannounced(self, app: str) -> AbstractContextManager[list[tuple[str, bytes]]]:
        """The task names and messages of some cancelled jobs, for the block to announce to Celery."""


class Chords(Protocol):
    """Which members each chord has counted, and their results until its body is sent."""

    def note(self, member: ChordMember, header: str | None) -> tuple[bool, str | None]:
        """Note that the backend is about to count a member. One that failed gives the backend's `header`.

        Return whether the member was noted before and, if it had failed, the chord's header.
        """

    def record(self, member: ChordMember, returned: ChordReturn, size: int) -> list[ChordReturn] | None:
        """Keep what a noted member returned. Once the ledger has that of every member, give them in order."""

    def close(self, group_id: str) -> None:
        """Erase the results of a chord whose body has been sent."""

    def run_id(self, group_id: str) -> str:
        """A value that differs when the same chord is sent a second time."""
