"""One run of a job's body: what came of it, and what is decided next.

`Run` keeps everything in memory, as a direct call and eager mode need. Its subclasses make it durable.
"""

import asyncio
import inspect
import random
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeVar

from celery import Task
from celery.exceptions import Ignore, Reject, Retry

from celery_resilient import publishing
from celery_resilient.classify import Verdict, classify
from celery_resilient.core import clock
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
from celery_resilient.core.message import Message
from celery_resilient.core.records import AttemptRecord, Checkpoint, ErrorInfo, Job
from celery_resilient.core.text import label
from celery_resilient.errors import GaveUp, StepError, StepFailed, TimedOut
from celery_resilient.execution import describe, timeouts, tracebacks, transactions
from celery_resilient.execution.coroutines import resolved
from celery_resilient.policy import Policy

T = TypeVar("T")

Body = Callable[[], Any]

_REQUEUE_AFTER = 1.0


@dataclass(frozen=True, slots=True)
class Halt:
    """A run that did not succeed, and the decision on it."""

    decision: Decision
    entry: AttemptRecord
    error: BaseException | None = None
    checkpoint: Checkpoint | None = None
    message: Message | None = None
    """What to send next time, if `retry()` changed it."""

    @property
    def final_error(self) -> Exception:
        return self.error if isinstance(self.error, Exception) else GaveUp(self.entry.why)


@dataclass(slots=True)
class Turn:
    """What the body has done so far in this run of it."""

    started_at: float
    asked: tuple[Failure, BaseException | None, Message | None] | None = None
    """A request for another attempt, which stands however the body ends."""
    stopped: Halt | None = None
    refusal: BaseException | None = None
    """What `retry()` raised when its retries had run out."""
    steps: set[str] = field(default_factory=set)
    failed_step: str = ""
    """The last step, if it failed. Once a later one has finished, a replay must not undo that on a guess."""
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


current: ContextVar["Run | None"] = ContextVar("run", default=None)
current_step: ContextVar[str | None] = ContextVar("step", default=None)


class Run:
    durable = False
    waits = False
    """Whether the job can run again after a wait. A direct call cannot."""
    hard_kill: timeouts.HardKill | None = None

    def __init__(self, task: Task, job: Job, call: describe.Call) -> None:
        self.task, self.job, self.call = task, job, call
        self.request: Any = None
        """Celery's context. It is set when the body is entered."""
        self.lost_steps: list[Checkpoint] | None = None
        self._secrets: list[str] | None = None
        self._checkpoints: dict[str, Checkpoint] | None = None
        self.turn = Turn(self.now())

    def perform(self, body: Body) -> Any:
        """Run the body once, with no decision after it."""
        try:
            return body()
        except Suspend as suspend:
            raise GaveUp(f"{suspend}, but a task that is called as a function runs only once") from None

    @contextmanager
    def active(self) -> Iterator[None]:
        tokens = current.set(self), current_step.set(None), publishing.sent_ids.set(set())
        lineage = publishing.lineage.set(None)
        try:
            yield
        finally:
            publishing.lineage.reset(lineage)
            for token in tokens:
                token.var.reset(token)  # type: ignore[arg-type]

    def attempt(self, body: Body) -> Any:
        """Run the body under the policy, and return its result or a `Halt`."""
        turn = self.turn = Turn(self.now())
        self.request.retries = self.job.progress.failures + self.job.progress.retries
        try:
            self.pass_gate(self.policy)
            if self.job.progress.started_at is None:
                self.job.progress = replace(self.job.progress, started_at=turn.started_at)
            result = self.within_limit(self.policy, lambda: resolved(body()))
            turn.require_steps_awaited()
        except BaseException as error:
            if not self._is_ours_to_decide(error):
                raise
            tracebacks.trim(error)
            if not (turn.stopped or (turn.asked and turn.asked[0].cause is Cause.RETRY)):
                return self.halt(self._setback_of(error), error)
        if turn.stopped:
            return turn.stopped
        if turn.asked:
            self.catch_up()
            return self.halt(*turn.asked)
        self.succeeded_under(self.policy)
        return result

    def halt(
        self, setback: Failure, error: BaseException | None = None, message: Message | None = None
    ) -> Halt:
        decision = self.decide(setback, self.job.progress, self.policy)
        failed = step_failure_behind(error)
        step = failed.key if failed else self.turn.failed_step if setback.verdict is Verdict.PERMANENT else ""
        return Halt(decision, self.entry(setback, decision, error, self.number, step), error, message=message)

    def stop(self, halt: Halt) -> NoReturn:
        """End the run here. That stands even if the body catches the exception."""
        self.turn.stopped = halt
        raise Suspend(halt.entry.why)

    def decide(self, setback: Failure, progress: Progress, policy: Policy) -> Decision:
        if setback.verdict in (Verdict.TRANSIENT, Verdict.TIMEOUT) and self.failed_under(policy):
            setback = replace(setback, free=True)
        return decide(setback, progress, policy, self.now(), random.random)

    def classify(self, error: BaseException, policy: Policy) -> Failure:
        if isinstance(error, TimedOut):
            return Failure(Cause.TIMEOUT, f"timed out: {error}", Verdict.TIMEOUT)
        if isinstance(error, StepError):
            return Failure(Cause.ERROR, "a step is used wrongly", fatal=Reason.PERMANENT)
        rule = self.task.classify if self.task.follows_policy else None
        return Failure.of(
            classify(error, now=self.now(), retry_on=policy.retry_on, fail_on=policy.fail_on, task_rule=rule)
        )

    def entry(
        self, setback: Failure, decision: Decision, error: BaseException | None, number: int, step: str
    ) -> AttemptRecord:
        return AttemptRecord(
            number=number,
            cause=setback.cause,
            why=self.shown(decision.why),
            started_at=self.turn.started_at,
            until=decision.until if isinstance(decision, Wait) else None,
            hostname=label((self.request and self.request.hostname) or ""),
            step=step and label(step),
            failure=self.describe(error) if error else ErrorInfo(),
        )

    def describe(self, error: BaseException) -> ErrorInfo:
        failure = describe.failure(error, self.secrets)
        if isinstance(error, StepFailed):
            return failure._replace(
                error_type=error.error_type or failure.error_type, place=label(f"step {error.key}")
            )
        return failure

    def shown(self, text: str) -> str:
        return describe.shown(text, describe.LONGEST_MESSAGE, self.secrets)

    def within_limit(self, policy: Policy, function: Callable[[], T], step: str = "") -> T:
        deadline = deadline_of(self.job.progress, self.policy)
        until_deadline = deadline and deadline - self.now()
        limits = [limit for limit in (policy.timeout, until_deadline) if limit is not None]
        if not limits:
            return timeouts.call_without_limit(function, self.hard_kill, step)
        return timeouts.Limit(min(limits), self.hard_kill, step).call(function)

    @property
    def checkpoints(self) -> dict[str, Checkpoint]:
        if self._checkpoints is None:
            self._checkpoints = {saved.key: saved for saved in self.load_checkpoints()}
        return self._checkpoints

    @property
    def may_have_steps(self) -> bool:
        """An earlier run may have saved steps that this one never reached."""
        if self._checkpoints is None:
            return self.job.resumed and self.task.follows_policy
        return bool(self._checkpoints)

    @property
    def number(self) -> int:
        return self.job.progress.failures + self.job.progress.retries + 1

    @property
    def policy(self) -> Policy:
        return self.effective(self.task.code_policy) if self.task.follows_policy else self.task.code_policy

    @property
    def secrets(self) -> list[str]:
        if self._secrets is None:
            self._secrets = describe.secrets_of(self.task, self.call)
        return self._secrets

    def _is_ours_to_decide(self, error: BaseException) -> bool:
        if isinstance(error, SystemExit | KeyboardInterrupt):
            return False
        if self.turn.stopped or (self.turn.asked and isinstance(error, Retry)):
            return True
        # A base class that publishes its own retry has handed the work on, as `replace()` does.
        handed_on = isinstance(error, Retry) and (
            self.request.is_eager or self.request.id in (publishing.sent_ids.get() or ())
        )
        is_failure = isinstance(error, Exception | asyncio.CancelledError)
        return is_failure and not (handed_on or isinstance(error, Ignore))

    def _setback_of(self, error: BaseException) -> Failure:
        if error is self.turn.refusal:
            return Failure(Cause.RETRY, "the task's own retries have run out", fatal=Reason.EXHAUSTED)
        if isinstance(error, Retry):
            return retry_setback(self.task, error, self.now())
        if isinstance(error, Reject):
            fatal = None if error.requeue else Reason.PERMANENT
            return Failure(Cause.REQUEUE, "the task rejected its message", after=_REQUEUE_AFTER, fatal=fatal)
        if isinstance(error, StepFailed):
            cause = Cause.TIMEOUT if error.reason == Reason.TIMEOUT else Cause.ERROR
            return Failure(cause, f"step {error.key!r} failed: {error.why}", fatal=Reason(error.reason))
        self.catch_up()
        return self.classify(error, self.policy)

    # What follows is where a run meets the ledger. In memory there is little to do.

    def now(self) -> float:
        return clock.now()

    def catch_up(self) -> None:
        """Learn of changes to the policies, which may have come while the body ran."""

    def effective(self, policy: Policy) -> Policy:
        return policy

    def pass_gate(self, policy: Policy) -> None:
        """Stop the run if a pause or an open breaker is in its way."""

    def failed_under(self, policy: Policy) -> bool:
        """Tell the policy's breaker of a transient failure, and say whether this run was its probe."""
        return False

    def succeeded_under(self, policy: Policy) -> None:
        """Tell the policy's breaker, if this run was its probe."""

    def before_step(self, key: str, *, atomic: bool) -> None:
        """Stop the run if the step cannot run where this run does."""

    def load_checkpoints(self) -> list[Checkpoint]:
        return []

    def save(
        self, checkpoint: Checkpoint, policy: Policy | None = None, entry: AttemptRecord | None = None
    ) -> None:
        """Commit a step's outcome, with the history entry of its failure if it failed."""

    def open_transactions(self) -> list[str]:
        return []

    def atomically(self, step: str) -> AbstractContextManager[object]:
        """The transaction in which a step's writes and its checkpoint commit together."""
        return transactions.atomic()

    def rewritten(self, retry: Retry, *, arguments: bool, options: dict[str, Any]) -> Message | None:
        """The message for a `retry()` that gave new arguments or options."""
        return None


def retry_setback(task: Task, retry: Retry, now: float) -> Failure:
    when = retry.when or 0
    after = when if isinstance(when, int | float) else (publishing.moment_of(task.app, when) or now) - now
    return Failure(Cause.RETRY, "the task asked for a retry", after=max(after, 0))


def step_failure_behind(error: BaseException | None) -> StepFailed | None:
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, StepFailed):
            return error
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None
