"""A job and its parts, as they pass between senders, workers and the ledger.

A sender inserts a `NewJob`. A worker takes it as a `Claim`, and runs its `Job`. Each attempt that does not
succeed leaves an `AttemptRecord`. The end is an `Outcome`, with a `Death` if it makes a dead letter, and the
last write is a `Finished`. Times are seconds since the epoch.
"""

import json
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, NamedTuple, Self

from celery_resilient.core.decision import Cause, Progress, Reason
from celery_resilient.core.lanes import lane_id
from celery_resilient.core.message import Message
from celery_resilient.core.states import State
from celery_resilient.policy import Policy


class Labels(NamedTuple):
    """What people and workers find a job by. All of it is fit to show: secrets are masked."""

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
    priority: int = 0
    via_broker: bool = False
    """Only the broker can deliver the job, so it is published when it is due."""
    needs_keys: str | None = None
    """The ids of encryption keys that some worker lacked for this job, with spaces between them."""
    grouping: str | None = None
    """The `Grouping.id` of the options that gave it the next two."""
    tenant: str | None = None
    line: str | None = None
    """Stands for its policy and its `ordered_by` value. The jobs of one line run one at a time."""

    @property
    def lane(self) -> str:
        return lane_id(
            self.app,
            self.queue,
            self.task_name,
            self.priority,
            self.via_broker,
            self.needs_keys,
            self.grouping,
        )


class Permit(NamedTuple):
    """A start that the rate limits have counted."""

    start_by: float
    """A job that reaches its body later must have its start counted again."""
    counted_at: float
    policy: Policy


class ErrorInfo(NamedTuple):
    """An error as text: masked, capped and storable."""

    error_type: str = ""
    error_message: str = ""
    traceback: str = ""
    place: str = ""
    """The function that raised it, which groups letters whatever ids their messages hold."""
    error_payload: str | None = None
    """If the job has secrets: the message and whole traceback as JSON, which the fields above then lack."""


class ProgressReport(NamedTuple):
    """The arguments of a call of `self.progress`."""

    done: int
    total: int | None
    note: str


class Interruption(NamedTuple):
    """What cut an attempt short. Whoever sees it notes it, and the job's next holder decides on it."""

    cause: Cause
    why: str
    stack: str = ""
    step: str = ""
    unconfirmed: bool = False
    """The job was claimed, and no start was recorded, so it may never have run."""


class AttemptRecord(NamedTuple):
    """One line of a job's history: what happened, and what was decided."""

    number: int
    cause: Cause
    why: str
    started_at: float
    until: float | None = None
    hostname: str = ""
    step: str = ""
    error: ErrorInfo = ErrorInfo()


class Outcome(NamedTuple):
    """How a job ended, kept until Celery has been notified."""

    state: State
    value: bytes = b""
    """The serialised result or error."""


class Death(NamedTuple):
    """What a dead letter says beyond the job's last attempt."""

    reason: Reason
    errbacks: bool = False
    completed: bool = False
    """The body returned; what failed came after it."""


class Uniqueness(NamedTuple):
    """A call's unique key, with the rule of its task's `unique` option."""

    key: str
    called_at: float
    """By the real clock, to tell which of two calls is the later."""
    until_started: bool = False
    remember: float = 0
    wait: float | None = None
    """Set if the task is debounced."""
    max_wait: float = 0

    def pack(self) -> str:
        return json.dumps(self)

    @classmethod
    def unpack(cls, stored: str) -> Self:
        return cls(*json.loads(stored))


NO_PROGRESS = Progress()


@dataclass(slots=True)
class Job:
    """A job as the process that holds it knows it."""

    id: str
    labels: Labels
    idempotency_key: str
    token: str = ""
    """Fences the holder's writes: one that carries an old token changes nothing."""
    progress: Progress = NO_PROGRESS
    outcome: Outcome | None = None
    interruption: Interruption | None = None
    replays: int = 0
    restarts: int = 0
    """Replays that undid finished steps. Each gives the steps new idempotency keys."""
    recorded_attempts: int = 0
    resumed: bool = False
    """It has run before, so it may have saved steps."""
    inline: bool = False
    """It runs in its caller, under `now()`."""
    parent_id: str | None = None
    cancel_requested: bool = False
    """As far as its holder has learnt."""
    seen_uncancelled_at: float = 0
    """When, by the monotonic clock, a write last showed that nobody had cancelled it."""
    was_interrupted: bool = False
    """A crash or a shutdown cut its last attempt short, perhaps in the middle of a step."""
    uniqueness: Uniqueness | None = None
    permit: Permit | None = None
    keeps_others_waiting: bool = False
    """It has a limited slot or its line's turn, so its end should be written without delay."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as plain values, which is quicker. Every job is sent to a prefork child this way."""
        progress = None if self.progress is NO_PROGRESS else self.progress
        return _unpickled_job, (
            self.id,
            tuple(self.labels),
            self.idempotency_key,
            self.token,
            progress,
            _later_fields(self),
        )


_later_fields = attrgetter(*(each.name for each in fields(Job)[5:]))


def _unpickled_job(
    job_id: str,
    labels: tuple[Any, ...],
    key: str,
    token: str,
    progress: Progress | None,
    later: tuple[Any, ...],
) -> Job:
    return Job(job_id, Labels._make(labels), key, token, progress or NO_PROGRESS, *later)


class Child(NamedTuple):
    """A new job's place among the children of a step."""

    parent_id: str
    fanout_id: str
    number: int
    keeps_result: bool


class NewJob(NamedTuple):
    """A job on its way into the ledger."""

    job: Job
    message: bytes | None
    """`Message.pack()`. A job that has ended already has none."""
    state: State
    due_at: float
    child: Child | None = None
    for_breaker: bool = False


class Claim(NamedTuple):
    """A job that a worker has taken from a lane."""

    job: Job
    stored_message: bytes
    due_at: float
    waited_for: Cause | None

    def message(self) -> Message:
        return Message.unpack(self.stored_message)


class Finished(NamedTuple):
    """A job that has nothing left to do."""

    job_id: str
    token: str
    state: State
    keep: float
    """Seconds for which it can still be looked up."""
    has_steps: bool = False
    """It may have step values to erase."""
    replayed: bool = False
    """It has a letter to resolve."""
    is_child: bool = False
    keeps_result: bool = False
    """Its result stays in the ledger."""
    result: bytes | None = None
    """The result to keep, unless `record_outcome` has stored it already."""
    keeps_message: bool = False
    unique_key: str | None = None
    """Jobs of this key may be waiting for its end."""
    has_attempts: bool = False
    """It may have errors' messages to erase."""
    for_breaker: bool = False
    """It is a success that its policy's breaker counts."""

    @classmethod
    def of(cls, job: Job, state: State, keep: float, *, has_steps: bool, for_breaker: bool = False) -> Self:
        finished = cls(
            job.id,
            job.token,
            state,
            keep,
            has_steps,
            bool(job.replays),
            is_child=bool(job.parent_id),
            has_attempts=bool(job.recorded_attempts),
            for_breaker=for_breaker,
        )
        if rule := job.uniqueness:
            return finished._replace(unique_key=rule.key, keep=max(keep, rule.remember))
        return finished
