"""The values that pass between workers and the ledger. Times are seconds since the epoch."""

from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import NamedTuple, Self

from celery_resilient.core.decision import Cause, Progress, Reason
from celery_resilient.core.identity import Stamp
from celery_resilient.core.message import Message

UNTOLD = "untold"
"""The duty of telling Celery about cancelled jobs, which a worker does itself."""


class State(StrEnum):
    WAITING = "waiting"
    HELD = "held"
    """Waiting for a breaker or a pause, not for a time."""
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    DEAD = "dead"
    DISCARDED = "discarded"
    CANCELLED = "cancelled"


class Labels(NamedTuple):
    """What people find a job by. All of it is fit to show: secrets are masked."""

    app: str
    task_id: str
    task_name: str
    queue: str
    policy: str = ""
    partition: str = ""
    key: str | None = None
    arguments: str = ""
    root_id: str | None = None
    group_id: str | None = None
    stamps: str | None = None
    """Celery's stamped headers as JSON, to revoke by."""
    replayable: bool = True


class Ticket(NamedTuple):
    """A worker's bid for a job."""

    stamp: Stamp
    token: str
    """Fences every later write: one that carries an old token changes nothing."""
    worker: str
    may_repeat: bool = False
    """The message has no stamp and was not redelivered, so an equal one before it was another job."""


class ErrorInfo(NamedTuple):
    """An error as text: masked, capped and storable."""

    error_type: str = ""
    error_message: str = ""
    traceback: str = ""
    place: str = ""
    """The function that raised it, which groups letters whatever ids their messages hold."""


class Interruption(NamedTuple):
    """What cut a run short, noted by whoever saw it for the job's next holder to decide on."""

    cause: Cause
    why: str
    stack: str = ""
    step: str = ""


class AttemptRecord(NamedTuple):
    """One line of a job's history: what happened, and what was decided."""

    number: int
    cause: Cause
    why: str
    started_at: float
    until: float | None = None
    hostname: str = ""
    step: str = ""
    failure: ErrorInfo = ErrorInfo()


class Outcome(NamedTuple):
    """How a job ended, kept until Celery has been told."""

    state: State
    value: bytes = b""
    """The serialised result or error."""


class Death(NamedTuple):
    """What a dead letter says beyond the job's last history entry."""

    reason: Reason
    error: bytes
    """The serialised error, kept until Celery has been told."""
    errbacks: bool = False
    completed: bool = False
    """The body returned; what failed came after it."""


@dataclass(slots=True)
class Job:
    """A job as the process that holds it knows it."""

    id: str
    labels: Labels
    idempotency_key: str
    token: str = ""
    progress: Progress = field(default_factory=Progress)
    outcome: Outcome | None = None
    interruption: Interruption | None = None
    replays: int = 0
    restarts: int = 0
    """Replays that undid finished steps. Each gives the steps new idempotency keys."""
    resumed: bool = False
    """It was in the ledger before this claim, so it may have saved steps."""


class Finished(NamedTuple):
    """A job whose outcome Celery has been told."""

    job_id: str
    token: str
    state: State
    keep: float
    """Seconds for which it can still be looked up."""
    has_steps: bool = False
    """It may have step values to erase."""
    replayed: bool = False
    """It has a letter to resolve."""

    @classmethod
    def of(cls, job: Job, state: State, keep: float, *, has_steps: bool) -> Self:
        return cls(job.id, job.token, state, keep, has_steps, bool(job.replays))


class Parcel(NamedTuple):
    """A job that enters the ledger without running."""

    job: Job
    message: Message
    due_at: float
    cause: Cause
    may_repeat: bool = False


class Outgoing(NamedTuple):
    """A stored message on its way to the broker."""

    stamp: Stamp
    message: Message


class Agenda(NamedTuple):
    """When the ledger next needs a worker, found in one query."""

    revision: int
    """Grows with every change to a policy, pause or breaker."""
    lanes: dict[str, float]
    """A lane is one policy's waiting jobs for one queue."""
    duties: dict[str, float]


class Stray(NamedTuple):
    """A running job that this worker should hold, or whose worker has stopped reporting."""

    token: str
    worker: str
    task_name: str
    task_id: str


class Admission(Enum):
    """What the breakers and pauses say to a job that is about to call out."""

    FREE = auto()
    PROBE = auto()
    HELD = auto()
    FENCED = auto()


class StepStatus(StrEnum):
    OPEN = "open"
    DONE = "done"
    FAILED = "failed"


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
