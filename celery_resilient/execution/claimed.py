"""The context of a job that a worker has claimed. It commits each outcome before Celery is notified of it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from celery import Task, signals
from celery.backends.base import DisabledBackend
from kombu.exceptions import EncodeError

from celery_resilient.classify import Verdict
from celery_resilient.core import grouping
from celery_resilient.core.decision import Cause, Failure, GiveUp, Reason, Wait
from celery_resilient.core.encryption import MissingKey
from celery_resilient.core.identity import SuccessorIds
from celery_resilient.core.message import Message
from celery_resilient.core.records import AttemptRecord, Death, Finished, Job, Outcome
from celery_resilient.core.states import State
from celery_resilient.core.workflows import Cancellation
from celery_resilient.errors import PermanentError
from celery_resilient.execution import calls, describe, missing_keys, outcomes
from celery_resilient.execution.context import AttemptResult, Body, Stop, Success, overrides
from celery_resilient.execution.durable import DurableContext
from celery_resilient.execution.timeouts import HardKill
from celery_resilient.outages import retry_until_available
from celery_resilient.signals import Event, announce, job_dead

_RETRIED_IN_PLACE = (Cause.ERROR, Cause.TIMEOUT, Cause.RETRY, Cause.CRASH, Cause.SHUTDOWN)
_IN_PLACE_FOR, _IN_PLACE_RUNS = 1.0, 10
_MOST_RENEWALS = 3
_NOTIFY_AGAIN_AFTER, _NOTIFY_AGAIN_WITHIN = 2.0, 300.0
_LARGEST_BATCHED_RESULT = 1000
_JUST_NOW = 0.001
"""Saving a step also reads whether the job was cancelled. That answer is reused for this many seconds."""


class ClaimedContext(DurableContext):
    """The context of a job on a worker. A wait gives the job back to the ledger, and frees its slot."""

    def __init__(
        self, task: Task, job: Job, message: Message, hard_kill: HardKill | None, *, may_retry_in_place: bool
    ) -> None:
        super().__init__(task, job, message)
        self.hard_kill = hard_kill
        self.waited: list[AttemptRecord] = []
        """A record of each attempt that ended in a wait."""
        self._in_place_until = time.monotonic() + _IN_PLACE_FOR if may_retry_in_place else 0
        self._body_runs = self._renewals = 0
        self._continues = False
        self._unwritten_result: bytes | None = None
        self._option_error: Exception | None = None
        self._has_changed_group = False

    def update_labels(self) -> None:
        """Relabel a job that was stored without its task's code, or before a deploy changed its policy."""
        job, task = self.job, self.task
        policy = task.code_policy.name if task.follows_policy else ""
        old, wanted = job.labels, grouping.of(task)
        current = (policy, describe.app_name(task.app), wanted and wanted.id)
        # A crash may have come between the last relabelling and the write of the unique key.
        may_lack_key = job.interruption and getattr(task, "unique", None)
        if may_lack_key or not old.arguments or (old.policy, old.app, old.grouping) != current:
            try:
                described = describe.job_of(task.app, job.id, self.message, task, self.call)
            except Exception as error:
                # Only its letter gets the arguments, so that a replay comes here again.
                job.labels = job.labels._replace(
                    arguments=describe.arguments(calls.for_show(task, self.call))
                )
                self._option_error = error
            else:
                job.labels, job.uniqueness = described.labels, described.uniqueness or job.uniqueness
                retry_until_available(self.ledger.queue.relabel, job)
                self._has_changed_group = bool(wanted) and (old.tenant, old.line) != (
                    job.labels.tenant,
                    job.labels.line,
                )

    def pass_uniqueness(self) -> None:
        """Give a unique job up if it is a duplicate, or if its twin is under way."""
        if self.job.uniqueness and not self.job.outcome:
            self.fenced = not retry_until_available(self.ledger.uniqueness.admit, self.job)

    def record_start(self) -> None:
        """Record the start beforehand if a crash must be known to be this job's.

        Otherwise the parent does, later.
        """
        job, runs_once = self.job, self.policy.max_crashes == 1
        if runs_once and job.interruption and job.interruption.unconfirmed:
            # Its start would have been recorded, so it had not started when its worker died.
            job.interruption, job.progress = None, replace(job.progress, crashes=0)
        if (runs_once or job.progress.crashes) and not (job.outcome or self.fenced):
            self.fenced = not retry_until_available(self.ledger.jobs.start, job)

    def refund_unused_permit(self) -> None:
        """A job that never reached its body, such as a duplicate, uses none of a rate."""
        if self.job.permit and not self._body_runs:
            retry_until_available(self.ledger.flow.refund, [self.job])

    @property
    def finished(self) -> Finished | None:
        """What is left to write, if the job has ended and Celery has been notified."""
        if self.fenced or not self.attempt.ending:
            return None
        has_steps = self.may_have_steps or bool(self.job.replays)
        state, policy = self.attempt.ending, self.policy
        counts = bool(policy.breaker) and state is State.SUCCEEDED
        finished = Finished.of(
            self.job, state, policy.keep_succeeded, has_steps=has_steps, for_breaker=counts
        )
        if finished.state is State.SUCCEEDED and self.keeps_result:
            return finished._replace(
                keeps_result=True, result=self._unwritten_result, keeps_message=self.task.keeps_message
            )
        return finished

    @property
    def keeps_result(self) -> bool:
        """Whether the job's result stays in the ledger. `outcomes.value_of` reads it."""
        return bool(self.job.parent_id or getattr(self.task, "keep_result", False))

    @contextmanager
    def around_attempt(self) -> Iterator[None]:
        if self.job.replays:
            self.request.expires = None
        self.attempt.ending = self.job.outcome and self.job.outcome.state
        try:
            yield
        finally:
            self.begin_successors()

    def begin_successors(self) -> None:
        """If the job has ended, treat what it sends from here on as its successors or errbacks."""
        ending = None if self.fenced else self.attempt.ending
        # A job succeeds once, but may die again after each replay.
        origin = (self.job.id, str(ending), 0 if ending is State.SUCCEEDED else self.job.replays)
        self.successor_ids = SuccessorIds(origin) if ending else None

    def call_body(self, body: Body) -> Any:
        if error := self._option_error:
            why = f"a flow-control option raised {self.error_line(error)}"
            raise PermanentError(why) from error
        if not self._may_start():
            self.stop(self.stop_for(Failure(Cause.REQUEUE, "it must wait for a limit or for its turn")))
        self._body_runs += 1
        return body()

    def record(self, result: AttemptResult) -> AttemptResult:
        if self._reporter:
            self._reporter.flush()
        if isinstance(result, Success):
            return self._record_success(result)
        self.job.progress = result.decision.progress
        if isinstance(result.decision, GiveUp):
            return self._record_failure(result, result.decision)
        self._record_wait(result, result.decision)
        return result

    def wait_in_place(self) -> bool:
        continues, self._continues = self._continues, False
        return continues

    def is_cancel_requested(self, *, finish_interrupted: bool) -> bool:
        job, cancelling = self.job, self.ledger.cancelling
        found = Cancellation.NONE
        if time.monotonic() > job.seen_uncancelled_at + _JUST_NOW:
            # The body's transaction may hold the job's row, and a second connection would wait for ever.
            with self.ledger.storage.joined() if self.open_transactions() else nullcontext():
                found = retry_until_available(cancelling.of, job)
        self.require_held(found is not Cancellation.FENCED)
        was_interrupted, job.was_interrupted = job.was_interrupted and finish_interrupted, False
        if found is Cancellation.NONE:
            return False
        return not was_interrupted or retry_until_available(cancelling.preceded_last_step, job)

    def end_cancelled(self) -> Stop:
        retry_until_available(self.ledger.cancelling.end, self.job, compensated=bool(self.attempt.cancelled))
        self.fenced = True
        return super().end_cancelled()

    def fail_outside_body(self, error: Exception) -> bool:
        """Decide on an error of the tracer's own, and say whether it is now the job's failure."""
        attempt, self.request = self.attempt, self.request or self.task.request
        if attempt.notified or self.fenced or (attempt.stopped and not attempt.ending):
            return False
        failure = self.classify(error, self.policy.override(retry_on=(), fail_on=()))
        if isinstance(error, MissingKey):  # As when it ends a chord, and cannot read another member's result.
            retry_until_available(missing_keys.relabel, self.job, error.key_id)
            failure = Failure(Cause.NOTIFY, f"it needs encryption key {error.key_id}", Verdict.TRANSIENT)
        if failure.verdict in (Verdict.TRANSIENT, Verdict.TIMEOUT):
            age = self.now() - (self.job.progress.started_at or self.now())
            after = min(_NOTIFY_AGAIN_AFTER + age / 5, _NOTIFY_AGAIN_WITHIN)
            wait = Wait(self.now() + after, f"Celery could not be notified: {failure.why}", self.job.progress)
            attempt.ending = None
            attempt.stopped = Stop(wait, self.attempt_record(Cause.NOTIFY, wait, error, self.number), error)
            self._record_wait(attempt.stopped, wait)
        elif (attempt.ending or (self.job.outcome and self.job.outcome.state)) in (None, State.SUCCEEDED):
            self.dead_letter(error, Reason.PERMANENT)
            return not self.fenced
        return False

    def dead_letter(self, error: Exception, reason: Reason) -> Stop:
        """Make a letter for a fault that is not the body's."""
        completed = self.attempt.ending is State.SUCCEEDED
        why = (
            "the body completed, but its result could not be passed on"
            if completed
            else "the body could not start"
        )
        give_up = GiveUp(reason, why, self.job.progress)
        stop = Stop(give_up, self.attempt_record(Cause.ERROR, give_up, error, self.number), error)
        self.attempt.stopped = self._record_failure(stop, give_up, completed)
        return self.attempt.stopped

    def _record_success(self, success: Success) -> AttemptResult:
        """Commit the result if Celery must be notified of it. Otherwise `finish` is the only write."""
        self.attempt.ending, request = State.SUCCEEDED, self.request
        if success.raised:
            self._record_outcome(outcomes.IGNORED)
            return success
        stored = not (request.ignore_result or isinstance(self.task.backend, DisabledBackend))
        needed = bool(stored or request.chain or request.callbacks or request.chord)
        # With nobody to notify, the only write is `finish`, which the parent makes in a batch.
        notifies, kept = needed or self._has_success_hooks(), self.keeps_result
        if not (notifies or kept):
            return success
        try:
            outcome = outcomes.of_result(self.task, success.value, needed=needed, kept=kept)
        except EncodeError as error:
            return self.dead_letter(error, Reason.PERMANENT)
        if notifies or len(outcome.value) > _LARGEST_BATCHED_RESULT:
            self._record_outcome(outcome)
        else:
            self._unwritten_result = outcome.value
        return success

    def _record_wait(self, stop: Stop, wait: Wait) -> None:
        """Commit the attempt, and give the job back to the ledger unless the next one can run here."""
        if not stop.is_recorded:
            self._continues = wait.until <= self.now() and self._may_retry_in_place(stop)
            if self._continues:
                write = self.ledger.jobs.record_attempt
                self.fenced = not retry_until_available(write, self.job, stop.record, stop.checkpoint)
                if stop.checkpoint:
                    self.checkpoints[stop.checkpoint.key] = stop.checkpoint
            else:
                self.reschedule(stop)
            self.announce_wait(stop.record)
        if not self.fenced:
            self.waited.append(stop.record)

    def _record_failure(self, stop: Stop, give_up: GiveUp, completed: bool = False) -> Stop:
        """Commit the job's last attempt, its error and, unless `throws` expects that, its dead letter."""
        error, reason = stop.final_error, give_up.reason
        record = stop.record if stop.error else stop.record._replace(error=self.error_info(error))
        ran_out = error is self.attempt.refusal or (
            reason not in (Reason.PERMANENT, Reason.UNKNOWN_ERROR) and self.policy.max_attempts > 1
        )
        needs_letter = (
            ran_out or completed or reason is Reason.CRASHED or not isinstance(error, tuple(self.task.throws))
        )
        death = (
            Death(reason, bool(self.request.errbacks or self.request.chord), completed)
            if needs_letter
            else None
        )
        self.attempt.ending = State.DEAD if death else State.FAILED
        outcome = Outcome(self.attempt.ending, outcomes.of_error(error, record.error.error_message))
        self._record_outcome(outcome, record, death)
        if self.job.parent_id and not self.fenced:
            retry_until_available(self.ledger.workflows.note_failure, self.job.parent_id)
        if death and not self.fenced:
            announce(job_dead, Event.of(self.job, str(reason), record))
        return stop._replace(record=record)

    def _record_outcome(
        self, outcome: Outcome, record: AttemptRecord | None = None, death: Death | None = None
    ) -> None:
        self.fenced = not retry_until_available(
            self.ledger.jobs.record_outcome, self.job, outcome, record, death
        )
        self.job.outcome = outcome

    def _may_start(self) -> bool:
        """Whether what the job was claimed under still holds: its tenant, its line and its permit."""
        if self._has_changed_group:
            return False
        while (
            (permit := self.job.permit) and self.now() > permit.start_by and self._renewals < _MOST_RENEWALS
        ):
            self._renewals += 1
            if not retry_until_available(self.ledger.flow.renew, self.job):
                return False
        return not permit or self.now() <= permit.start_by

    def _may_retry_in_place(self, stop: Stop) -> bool:
        """Whether an attempt that need not wait may follow at once, without going back to its lane."""
        has_time = time.monotonic() < self._in_place_until and self._body_runs <= _IN_PLACE_RUNS
        policy = self.policy
        # Each start counts against a rate, and only a claim counts it.
        is_metered = policy.release_per_second or (
            self._body_runs and (policy.max_rate or policy.tenant_rate)
        )
        needs_claim = stop.message or is_metered or stop.record.cause not in _RETRIED_IN_PLACE
        return (has_time or not self._body_runs) and not needs_claim

    def _has_success_hooks(self) -> bool:
        hooked = overrides(self.task, "on_success") or overrides(self.task, "after_return")
        return hooked or bool(signals.task_success.receivers)
