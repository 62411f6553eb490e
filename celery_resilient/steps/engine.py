"""What happens at a step: it is answered from its checkpoint, or tried, saved and perhaps waited for."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

from celery.exceptions import TaskPredicate
from django.db import IntegrityError

from celery_resilient.classify import Verdict
from celery_resilient.core import encryption
from celery_resilient.core.checkpoints import Checkpoint, StepStatus
from celery_resilient.core.decision import (
    Cause,
    Decision,
    Failure,
    GiveUp,
    Progress,
    Reason,
    Wait,
    cutoff_before,
)
from celery_resilient.core.durations import in_words
from celery_resilient.errors import Cancelled, StepError, StepFailed, TimedOut, TransientError
from celery_resilient.execution import error_text, tracebacks
from celery_resilient.execution.context import JobContext, Stop, Suspend, step_failure_behind
from celery_resilient.ledger import ledger
from celery_resilient.outages import retry_until_available
from celery_resilient.policy import Policy, resolve
from celery_resilient.steps import values

LARGEST_VALUE = 4 * 2**20
_FITS_ANYWHERE = 2**16
_ROUNDING = 0.00001

Observer = Callable[[JobContext, str], None]
_observers: list[Observer] = []
_last_position: WeakKeyDictionary[JobContext, int] = WeakKeyDictionary()


@contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """Call `observer` with the key of each step whose outcome has just been committed."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


class PollRules(NamedTuple):
    interval: float
    max_attempts: int
    timeout: float | None


class Step:
    def __init__(self, context: JobContext, checkpoint: Checkpoint) -> None:
        self.context, self.checkpoint, self.key = context, checkpoint, checkpoint.key
        self.given_key = context.given_keys.get(self.key, self.key)
        self.compensates = False
        """It is in a block that handles a failure or a cancellation, so no cancellation stops it."""

    def call(self, function: Callable[[], Any], policy: Policy | str | None, *, atomic: bool) -> Any:
        if self.checkpoint.status is StepStatus.OPEN:
            own = resolve(policy) if policy else self.context.task.code_policy
            self.context.pass_gate(self.context.effective(own))
            try:
                done = (
                    self._atomically(function, own) if atomic else self._save(self._try(function, own), own)
                )
            except _Failed as failed:
                error = failed.error
            else:
                self.context.succeeded_under(self.context.effective(own))
                self.remember(done)
                return self.outcome()
            self._retry_or_fail(error, own)
        return self.outcome()

    def sleep(self, length: float) -> None:
        if self.checkpoint.status is StepStatus.OPEN:
            until = self.checkpoint.until or self.context.now() + length
            # A job that a person has made due before its time goes on.
            if self.checkpoint.until is None and length and self.context.waits:
                why = f"sleeps until {datetime.fromtimestamp(until, UTC).isoformat(timespec='seconds')}"
                self._wait(Failure(Cause.SLEEP, why), Wait(until, why, Progress()))
            self.remember(self._save(None))

    def poll(self, predicate: Callable[[], Any], rules: PollRules) -> Any:
        if self.checkpoint.status is StepStatus.OPEN:
            own = self.context.task.code_policy
            self.context.pass_gate(self.context.effective(own))
            try:
                value = self._try(predicate, own)
                while not value and self._skip_interval(rules):
                    value = self._try(predicate, own)
            except _Failed as failed:
                self._poll_again(failed.error, own, rules)
            self.context.succeeded_under(self.context.effective(own))
            if not value:
                self._poll_again(None, own, rules)
            self.remember(self._save(value, own))
        return self.outcome()

    def finish(self, value: object) -> None:
        self.remember(self._save(value))

    def fail(
        self,
        failure: Failure,
        decision: Decision,
        error: BaseException | None = None,
        shown: tuple[str, str] | None = None,
    ) -> NoReturn:
        """Save the step as failed, and raise `StepFailed`. `shown` is a child's error type and message."""
        record = self.context.attempt_record(
            failure.cause, decision, error, self.checkpoint.failures + 1, self.key
        )
        if shown:
            record = record._replace(error=self.context.secrets.error_of_child(*shown))
        reason = decision.reason if isinstance(decision, GiveUp) else Reason.EXHAUSTED
        message = error_text.revealed(record.error).error_message
        outcome = (record.error.error_type, message or record.why, reason, record.why)
        failed = self.changed(
            status=StepStatus.FAILED, value=values.dumps(outcome), failures=decision.progress.failures
        )
        self.context.save(failed, record=record)
        self.remember(failed)
        self.context.attempt.failed_step = self.key
        raise StepFailed(self.given_key, *outcome) from error

    def time_out(self, why: str, error: BaseException | None = None) -> NoReturn:
        self.fail(
            Failure(Cause.TIMEOUT, why),
            GiveUp(Reason.TIMEOUT, why, Progress(self.checkpoint.failures)),
            error,
        )

    def hold(
        self, cause: Cause, why: str, gate: str, until: float | None, *, until_deadline: bool = True
    ) -> NoReturn:
        """Wait at a gate, until `until`, the job's deadline or its expiry at most."""
        context = self.context
        cutoffs = (context.deadline, context.job.progress.expires_at) if until_deadline else ()
        first = min(filter(None, (until, *cutoffs)), default=None)
        wait = Wait(first or math.inf, f"step {self.key!r}: {why}", context.job.progress)
        record = context.attempt_record(cause, wait, None, 1, self.key)._replace(until=first)
        context.stop(Stop(wait, record, checkpoint=self.changed(until=until), gate=gate))

    def cancel(self, cancelled: Cancelled, stop: Stop | None = None) -> NoReturn:
        """Raise `Cancelled` here, now and on every resume. `stop` is how a deadline then ends the job."""
        if not self.context.attempt.cancelled:
            value = values.dumps((cancelled.reason, cancelled.why))
            stopped = self.changed(status=StepStatus.CANCELLED, value=value)
            self.context.save(stopped)
            self.remember(stopped)
        self._raise(cancelled, stop)

    def raise_cancelled(self) -> NoReturn:
        self._raise(Cancelled(self.given_key, *values.loads(self.checkpoint.value or "")), None)

    def _raise(self, cancelled: Cancelled, stop: Stop | None) -> NoReturn:
        context, attempt = self.context, self.context.attempt
        if not attempt.cancelled and cancelled.reason == Reason.DEADLINE:
            stop = stop or context.stop_for(Failure(Cause.ERROR, cancelled.why, fatal=Reason.DEADLINE))
            attempt.past_deadline = stop._replace(record=stop.record._replace(step=self.key))
        attempt.cancelled = attempt.cancelled or cancelled
        raise cancelled

    def _atomically(self, function: Callable[[], Any], policy: Policy) -> Checkpoint:
        context, done = self.context, None
        try:
            with context.atomically(self.key):
                done = self._save(self._try(function, policy), policy)
        except (_Failed, StepError, TaskPredicate):
            raise
        except Exception as error:
            if done is None or (isinstance(error, IntegrityError) and not self._is_saved()):
                raise _Failed(error) from None
            # The commit may have gone through, its answer lost or an `on_commit` hook raising after it.
            # Only the ledger knows, so the job runs again from there, and the body must not compensate.
            context.stop(context.stop_for(context.classify(error, context.policy), error))
        return done

    def _is_saved(self) -> bool:
        saved = retry_until_available(ledger().steps.load, self.context.job) if self.context.durable else []
        return any(each.key == self.key and each.status is StepStatus.DONE for each in saved)

    def _try(self, function: Callable[[], Any], policy: Policy) -> Any:
        context, policy = self.context, self.context.effective(policy)
        if context.job.interruption and context.job.interruption.step == self.key:
            why, context.job.interruption = context.job.interruption.why, None
            raise _Failed(TimedOut(why))
        asked_before = context.attempt.asked
        try:
            value = context.within_limit(policy, function, self.key)
        except (Exception, asyncio.CancelledError) as error:
            if context.attempt.stopped or not self._is_own(error):
                raise
            tracebacks.trim(error, keep_last=True)
            raise _Failed(error) from None
        if context.attempt.stopped:
            raise Suspend(context.attempt.stopped.record.why)
        if (asked := context.attempt.asked) and asked is not asked_before:
            # The step has asked for another attempt, so it is not finished.
            if asked[0].cause is Cause.RETRY:
                context.stop(context.stop_for(*asked))
            context.attempt.asked = asked_before
            raise _Failed(asked[1] or TransientError(asked[0].why, asked[0].after))
        return value

    def _is_own(self, error: BaseException) -> bool:
        """Whether the step's policy decides on the error, and not the job's."""
        return not isinstance(error, StepError | TaskPredicate)

    def _save(self, value: object, policy: Policy | None = None) -> Checkpoint:
        done = self.changed(status=StepStatus.DONE, value=self._encode(value))
        self.context.save(done, policy and self.context.effective(policy))
        return done

    def changed(self, **changes: Any) -> Checkpoint:
        return self.checkpoint._replace(position=self._position(), **changes)

    def _position(self) -> int:
        """Steps are numbered in the order of their outcomes, so a replay can tell what followed a failure."""
        context = self.context
        last = _last_position.get(context) or max(
            (each.position for each in context.checkpoints.values()), default=0
        )
        _last_position[context] = last if last and self.checkpoint.position == last else last + 1
        return _last_position[context]

    def _encode(self, value: object) -> str:
        try:
            encoded = values.dumps(value)
        except Exception as error:
            raise StepError(
                f"step {self.key!r} ran, but its value cannot be saved as JSON: {error}"
            ) from error
        if len(encoded) > (most := self._room_for(len(encoded))):
            raise StepError(
                f"step {self.key!r} ran, but its value has {len(encoded):,} bytes and the limit is "
                f"{most:,}: store it elsewhere and return a reference"
            )
        return encoded

    def _room_for(self, size: int) -> int:
        if size < _FITS_ANYWHERE or not self.context.durable:
            return LARGEST_VALUE
        return min(LARGEST_VALUE, encryption.room_in(retry_until_available(ledger().storage.capacity)))

    def outcome(self) -> Any:
        """The saved value, decoded on the first run too, so that every run sees the same types."""
        value = values.loads(self.checkpoint.value or "")
        if self.checkpoint.status is StepStatus.FAILED:
            self.context.attempt.failed_step = self.key
            raise StepFailed(self.given_key, *value)
        self.context.secrets.note_step(self.given_key, self.checkpoint.value or "")
        self.context.attempt.failed_step = ""
        return value

    def _retry_or_fail(self, error: BaseException, policy: Policy) -> NoReturn:
        self.context.refresh_controls()
        policy = self.context.effective(policy)
        failure = self.context.classify(error, policy)
        if error is self.context.attempt.refusal:
            failure = Failure(Cause.RETRY, "the task's own retries have run out", fatal=Reason.EXHAUSTED)
        self._follow(failure, self._decide(failure, policy), error)

    def _skip_interval(self, rules: PollRules) -> bool:
        """Spend a poll's attempt and its interval without unwinding the body, if the clock can move."""
        context, spent = self.context, self.checkpoint.failures + 1
        now = context.now()
        until = now + rules.interval
        is_early = (self.checkpoint.until or 0) > now
        times_out = rules.timeout is not None and until > self.checkpoint.started_at + rules.timeout
        if is_early or times_out or spent >= rules.max_attempts:
            return False
        if cutoff_before(until, context.job.progress, context.policy) or not context.skip_to(until, spent):
            return False
        self.checkpoint = self.checkpoint._replace(failures=spent, until=None)
        return True

    def _poll_again(self, error: BaseException | None, policy: Policy, rules: PollRules) -> NoReturn:
        """Decide on a check that has not succeeded, and wait for the next or fail the step.

        A poll is a step with a fixed wait, for which "not yet" is one more transient failure.
        """
        self.context.refresh_controls()
        interval, most = rules.interval, rules.max_attempts
        policy = self.context.effective(policy).override(
            backoff="fixed", delay=interval, max_delay=interval, delays=None, jitter="none", max_attempts=most
        )
        not_yet = Failure(Cause.ERROR, "not yet", Verdict.TRANSIENT)
        failure = self.context.classify(error, policy) if error else not_yet
        decision = self._decide(failure, policy if error else policy.override(breaker=None))
        failure, now, until = (
            failure if error else replace(failure, cause=Cause.POLL),
            self.context.now(),
            self.checkpoint.until,
        )
        if until and until > now and failure.verdict is Verdict.TRANSIENT:
            decision = Wait(
                until, "not yet; an early check spends no attempt", Progress(self.checkpoint.failures)
            )
        if rules.timeout is not None and isinstance(decision, Wait):
            end = self.checkpoint.started_at + rules.timeout
            if now >= end - _ROUNDING:
                self.time_out(f"not yet after {in_words(rules.timeout)}", error)
            decision = replace(decision, until=min(decision.until, end))
        self._follow(failure, decision, error)

    def _decide(self, failure: Failure, policy: Policy) -> Decision:
        # The job's deadline ends the job, not the step. Only a policy of the step's own sets one for it.
        is_own = policy.name != self.context.policy.name
        progress = Progress(
            self.checkpoint.failures, started_at=self.checkpoint.started_at if is_own else None
        )
        return self.context.decide(failure, progress, policy)

    def _follow(self, failure: Failure, decision: Decision, error: BaseException | None) -> NoReturn:
        if isinstance(decision, Wait) and self.context.waits:
            self._wait(failure, decision, error)
        self.fail(failure, decision, error)

    def _wait(self, failure: Failure, wait: Wait, error: BaseException | None = None) -> NoReturn:
        context, why = self.context, f"step {self.key!r}: {wait.why}"
        decision: Decision = Wait(wait.until, why, context.job.progress)
        cutoff = None if self.compensates else cutoff_before(wait.until, context.job.progress, context.policy)
        if cutoff:
            decision = replace(cutoff, why=f"{why}; {cutoff.why}")
        record = context.attempt_record(
            failure.cause, decision, error, self.checkpoint.failures + 1, self.key
        )
        if cutoff and cutoff.reason is Reason.DEADLINE:
            self.cancel(
                Cancelled(self.given_key, cutoff.reason.value, record.why), Stop(decision, record, error)
            )
        waiting = self.changed(failures=wait.progress.failures, until=wait.until)
        context.stop(Stop(decision, record, error, waiting))

    def remember(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.context.checkpoints[self.key] = checkpoint
        for observer in _observers:
            observer(self.context, self.key)


class Item(Step):
    """One call of a chunk. The steps within it are saved before it is."""

    def _is_own(self, error: BaseException) -> bool:
        # What follows a failed step ends the job as that step's failure, so that a replay tries the step.
        failed = step_failure_behind(error)
        key = failed.key if failed else self.context.attempt.failed_step
        return super()._is_own(error) and not key.startswith(f"{self.key}/")


class _Failed(Exception):
    """Carries a step's own error out through its transaction."""

    def __init__(self, error: BaseException) -> None:
        self.error = error
