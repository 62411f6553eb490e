"""The context of one job while it runs: what its body, its steps and the executor know of it.

`JobContext` keeps everything in memory, as a direct call needs. Its subclasses differ in where they record
an attempt and in how they wait for the next.
"""

import asyncio
import inspect
import random
import weakref
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

from celery import Task

from celery_resilient.classify import Verdict, classify
from celery_resilient.core import clock
from celery_resilient.core.checkpoints import Checkpoint
from celery_resilient.core.decision import (
    Cause,
    Decision,
    Failure,
    Progress,
    Reason,
    Wait,
    deadline_of,
    decide,
)
from celery_resilient.core.identity import SuccessorIds
from celery_resilient.core.message import Message
from celery_resilient.core.records import AttemptRecord, ErrorInfo, Job, ProgressReport
from celery_resilient.core.states import State
from celery_resilient.core.text import label
from celery_resilient.errors import Cancelled, GaveUp, StepError, StepFailed, TimedOut
from celery_resilient.execution import error_text, timeouts, transactions
from celery_resilient.execution.calls import Call
from celery_resilient.execution.secrets import JobSecrets
from celery_resilient.policy import Policy

T = TypeVar("T")

Body = Callable[[], Any]


class Success(NamedTuple):
    """An attempt whose body has nothing more to do."""

    value: Any = None
    raised: Exception | None = None
    """An `Ignore`, or the `Retry` of a base class that has published its own retry. Both end the job."""


class Stop(NamedTuple):
    """An attempt that did not succeed, and the decision on it."""

    decision: Decision
    record: AttemptRecord
    error: BaseException | None = None
    checkpoint: Checkpoint | None = None
    message: Message | None = None
    """The job's next message, if `retry()` changed it."""
    is_recorded: bool = False
    """A gate has recorded it already, and holds the job."""
    gate: str = ""
    """Where the job is to wait for a signal or for its children."""

    @property
    def final_error(self) -> Exception:
        return self.error if isinstance(self.error, Exception) else GaveUp(self.record.why)


AttemptResult = Success | Stop


@dataclass(slots=True)
class AttemptState:
    """What has happened so far in the current run of the body."""

    started_at: float
    entered: bool = False
    """Celery has called the task for this attempt."""
    asked: tuple[Failure, BaseException | None, Message | None] | None = None
    """A request for another attempt, which stands however the body ends."""
    stopped: Stop | None = None
    """Set once the attempt is known not to succeed, which stands even if the body goes on."""
    ending: State | None = None
    """The state in which the job will end, once that is known."""
    notified: bool = False
    """The result backend has the job's outcome, and its successors or errbacks have been sent."""
    refusal: BaseException | None = None
    """What `retry()` raised when its retries had run out."""
    sent_task_ids: set[str] = field(default_factory=set)
    steps: set[str] = field(default_factory=set)
    failed_step: str = ""
    """The last step, if it failed. Once a later one has finished, a replay must not undo that on a guess."""
    cancelled: Cancelled | None = None
    """Set once a step has raised it, which stands however the body deals with it."""
    past_deadline: Stop | None = None
    """The end of a job whose `Cancelled` was for its deadline."""
    ignores_deadline: bool = False
    """The deadline must not cut short what runs now, because that is how the body compensates."""
    step_lock: asyncio.Lock | None = None
    awaitables: dict[Coroutine[Any, Any, Any], str] = field(default_factory=dict)
    """The steps that the body has been handed to await, with their keys."""

    def require_steps_awaited(self) -> None:
        unstarted = [each for each in self.awaitables if inspect.getcoroutinestate(each) == "CORO_CREATED"]
        for coroutine in unstarted:
            coroutine.close()
        if unstarted:
            raise StepError(
                f"step {self.awaitables[unstarted[0]]!r} never ran: `await` it, or in a body that is not "
                "async use step.run, step.delay or step.poll"
            )


class Suspend(BaseException):
    """Unwinds the body of a job that stops here for now."""


current: ContextVar["JobContext | None"] = ContextVar("job", default=None)
current_step: ContextVar[str | None] = ContextVar("step", default=None)

running: set["JobContext"] = set()
"""The jobs that this process is running, in any thread."""


class JobContext:
    """A running job: its task, policy, steps and current attempt."""

    durable = False
    """Whether the ledger has the job."""
    waits = False
    """Whether the job can run again after a wait. A direct call cannot."""
    fenced = False
    """Another holder has the job, or it was cancelled. Nothing more may be written or announced."""
    hard_kill: timeouts.HardKill | None = None

    def __init__(self, task: Task, job: Job, call: Call | None) -> None:
        self.task, self.job, self._call = task, job, call
        self.request: Any = None
        """Celery's context. It is set when the task is called."""
        self.successor_ids: SuccessorIds | None = None
        """Set while what the job sends is a successor or an errback."""
        self.lost_steps: list[Checkpoint] | None = None
        self.secrets = JobSecrets(task, partial(getattr, weakref.proxy(self), "call"))
        self._repeats_outcome = bool(job.outcome and task.follows_policy)
        self.hidden_keys: dict[str, str] = {}
        """The stored form of each step key that may not be shown."""
        self.given_keys: dict[str, str] = {}
        """The reverse: what the body called each of those steps."""
        self._policy: Policy | None = None
        self._checkpoints: dict[str, Checkpoint] | None = None
        self.attempt = AttemptState(self.now())

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this the job that `self.attempt`, `step` and the like refer to."""
        job, step = current.set(self), current_step.set(None)
        running.add(self)
        try:
            yield
        finally:
            running.discard(self)
            current_step.reset(step)
            current.reset(job)

    @contextmanager
    def sending_successors_of(self, origin: object) -> Iterator[None]:
        """Derive the job ids of what the block sends from `origin`."""
        before, self.successor_ids = self.successor_ids, SuccessorIds(origin)
        try:
            yield
        finally:
            self.successor_ids = before

    def stop_for(
        self, failure: Failure, error: BaseException | None = None, message: Message | None = None
    ) -> Stop:
        """Decide on a failure of the job itself, under the job's policy."""
        decision = self.decide(failure, self.job.progress, self.policy)
        if failed := step_failure_behind(error):
            step = self.stored_key(failed.key)
        else:
            step = self.attempt.failed_step if failure.verdict is Verdict.PERMANENT else ""
        record = self.attempt_record(failure.cause, decision, error, self.number, step)
        return Stop(decision, record, error, message=message)

    def stop(self, stop: Stop) -> NoReturn:
        """End the attempt here. That stands even if the body catches the exception."""
        self.attempt.stopped = stop
        raise Suspend(stop.record.why)

    def decide(self, failure: Failure, progress: Progress, policy: Policy) -> Decision:
        if failure.verdict in (Verdict.TRANSIENT, Verdict.TIMEOUT) and self.failed_under(policy):
            failure = replace(failure, free=True)
        return decide(failure, progress, policy, self.now(), random.random)

    def classify(self, error: BaseException, policy: Policy) -> Failure:
        if isinstance(error, TimedOut):
            return Failure(Cause.TIMEOUT, f"timed out: {error}", Verdict.TIMEOUT)
        if isinstance(error, StepError):
            return Failure(Cause.ERROR, "a step is used wrongly", fatal=Reason.PERMANENT)
        rule = self.task.classify if self.task.follows_policy else None
        return Failure.of(
            classify(error, now=self.now(), retry_on=policy.retry_on, fail_on=policy.fail_on, task_rule=rule)
        )

    def attempt_record(
        self, cause: Cause, decision: Decision, error: BaseException | None, number: int, step: str = ""
    ) -> AttemptRecord:
        return AttemptRecord(
            number=number,
            cause=cause,
            why=error_text.shown(
                decision.why, error_text.LONGEST_MESSAGE, self.secrets.known if error else ()
            ),
            started_at=self.attempt.started_at,
            until=decision.until if isinstance(decision, Wait) else None,
            hostname=label((self.request and self.request.hostname) or ""),
            step=step and label(step),
            error=self.error_info(error) if error else ErrorInfo(),
        )

    def error_info(self, error: BaseException) -> ErrorInfo:
        info = self.secrets.error_info(error)
        if isinstance(error, StepFailed):
            return info._replace(
                error_type=error.error_type or info.error_type,
                place=label(f"step {self.stored_key(error.key)}"),
            )
        return info

    def error_line(self, error: BaseException) -> str:
        """The error in one line, for a log."""
        info = self.error_info(error)
        return f"{info.error_type}: {info.error_message}"

    def stored_key(self, step_key: str) -> str:
        return self.hidden_keys.get(step_key, step_key)

    def within_limit(self, policy: Policy, function: Callable[[], T], step: str = "") -> T:
        deadline = self.deadline
        until_deadline = deadline and deadline - self.now()
        limits = [limit for limit in (policy.timeout, until_deadline) if limit is not None]
        if not limits:
            return timeouts.call_without_limit(function, self.hard_kill, step)
        return timeouts.Limit(min(limits), self.hard_kill, step).call(function)

    @property
    def deadline(self) -> float | None:
        return None if self.attempt.ignores_deadline else deadline_of(self.job.progress, self.policy)

    @property
    def call(self) -> Call:
        """The arguments as they were sent."""
        assert self._call
        return self._call

    @property
    def checkpoints(self) -> dict[str, Checkpoint]:
        if self._checkpoints is None:
            self._checkpoints = {saved.key: saved for saved in self.load_checkpoints()}
        return self._checkpoints

    @property
    def may_have_steps(self) -> bool:
        """Whether the ledger may have steps of this job.

        An earlier run may have saved steps that this one never reached.
        """
        if self._checkpoints is None:
            return self.job.resumed and self.task.follows_policy
        return bool(self._checkpoints)

    @property
    def number(self) -> int:
        """1 on the first attempt."""
        return self.job.progress.failures + self.job.progress.retries + 1

    @property
    def policy(self) -> Policy:
        """The job's policy, with the admin's override as of the last `refresh_controls`."""
        if self._policy is None:
            written = self.task.code_policy
            self._policy = self.effective(written) if self.task.follows_policy else written
        return self._policy

    @property
    def result_may_be_secret(self) -> bool:
        return self.result_may_hold_step_secret or self.secrets.exist

    @property
    def result_may_hold_step_secret(self) -> bool:
        """Whether a step's secret may have gone into the result.

        A result that is only being repeated comes from a run whose steps this one has not seen.
        """
        return self._repeats_outcome or self.secrets.exist_in_steps

    # The subclasses override the methods below. These defaults suit a job that is only in memory.

    def now(self) -> float:
        return clock.now()

    def around_attempt(self) -> AbstractContextManager[object]:
        """Encloses all of an attempt's stages."""
        return nullcontext()

    def call_body(self, body: Body) -> Any:
        return body()

    def record(self, result: AttemptResult) -> AttemptResult:
        """Commit what came of the attempt, and return what Celery is to be notified of."""
        if isinstance(result, Stop):
            self.job.progress = result.decision.progress
        return result

    def report(self, report: ProgressReport) -> None:
        """Note what the body says of its progress."""

    def wait_in_place(self) -> bool:
        """Wait for the next attempt if it is to run here, and say whether it is."""
        return False

    def skip_to(self, moment: float, checks: int) -> bool:
        """Move the clock on for a poll that has made so many checks. Only the test kit can."""
        return False

    def refresh_controls(self) -> None:
        """Learn of changes to the policies, which may have come while the body ran."""

    def effective(self, policy: Policy) -> Policy:
        return policy

    def pass_gate(self, policy: Policy) -> None:
        """Stop the attempt if a pause or an open breaker is in its way."""

    def failed_under(self, policy: Policy) -> bool:
        """Report a transient failure to the policy's breaker, and say whether this attempt was its probe."""
        return False

    def succeeded_under(self, policy: Policy) -> None:
        """Report a success to the policy's breaker, if this attempt was its probe."""

    def before_step(self, key: str, *, atomic: bool) -> None:
        """Stop the attempt if the step cannot run where this attempt does."""

    def is_cancel_requested(self, *, finish_interrupted: bool) -> bool:
        """Whether the job has been asked to stop. One that was cancelled by force stops here.

        With `finish_interrupted`, it says no once if a crash may have cut the coming step short.
        """
        return False

    def end_cancelled(self) -> Stop:
        """End the job as cancelled."""
        return self.stop_for(Failure(Cause.ERROR, "the job was cancelled", fatal=Reason.PERMANENT))

    def require_worker(self, why: str) -> None:
        """Stop the attempt if it runs in its caller, and a worker could take it over."""

    def require_held(self, written: T | None) -> T:
        """Return what a write to the ledger gave, or stop the attempt if that was fenced off."""
        if not written:
            self.fenced = True
            self.stop(self.stop_for(Failure(Cause.SHUTDOWN, "the job was cancelled or taken over")))
        return written

    def decrypting(self) -> AbstractContextManager[object]:
        """Encloses the reading of stored values."""
        return nullcontext()

    def load_checkpoints(self) -> list[Checkpoint]:
        return []

    def save(
        self, checkpoint: Checkpoint, policy: Policy | None = None, record: AttemptRecord | None = None
    ) -> None:
        """Commit a step's outcome, with the record of its last attempt if it failed."""

    def open_transactions(self) -> list[str]:
        return []

    def atomically(self, step: str) -> AbstractContextManager[object]:
        """The transaction in which a step's writes and its checkpoint commit together."""
        return transactions.atomic()


def overrides(task: Task | type[Task], name: str) -> bool:
    """Whether the task has its own version of one of Celery's hooks."""
    return getattr(task if isinstance(task, type) else type(task), name) is not getattr(Task, name)


def step_failure_behind(error: BaseException | None) -> StepFailed | None:
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, StepFailed):
            return error
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None
