"""A claimed job's run inside Celery's tracer: commit what came of it, then let the tracer tell Celery."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from billiard.einfo import RemoteTraceback
from celery import Task, signals
from celery.backends.base import DisabledBackend
from celery.exceptions import Ignore, Reject, Retry, TimeLimitExceeded, WorkerLostError
from kombu.exceptions import EncodeError

from celery_resilient import guards, publishing
from celery_resilient.classify import Verdict
from celery_resilient.core.decision import Cause, Failure, GiveUp, Reason, Wait, cutoff_before
from celery_resilient.core.message import Message
from celery_resilient.core.records import AttemptRecord, Death, Interruption, Job, Outcome, State
from celery_resilient.durable import DurableRun
from celery_resilient.execution import describe
from celery_resilient.execution.timeouts import HardKill
from celery_resilient.outages import retry_until_available
from celery_resilient.run import Body, Halt
from celery_resilient.sending import outbox
from celery_resilient.signals import Event, announce, job_dead, job_retrying
from celery_resilient.worker import outcomes
from celery_resilient.worker.delivery import Delivery

_MAY_STAY = (Cause.ERROR, Cause.TIMEOUT, Cause.RETRY, Cause.CRASH, Cause.SHUTDOWN)
_TELL_AGAIN_AFTER, _TELL_AGAIN_WITHIN = 2.0, 300.0


class JobRun(DurableRun):
    def __init__(
        self,
        task: Task,
        job: Job,
        call: describe.Call,
        delivery: Delivery,
        hard_kill: HardKill | None,
        *,
        stay_until: float,
    ) -> None:
        super().__init__(task, job, call, delivery.message)
        self.worker, self.hard_kill, self._stay_until = delivery.ticket.worker, hard_kill, stay_until
        self.ending: State | None = job.outcome and job.outcome.state
        """Set once the job has an outcome. Without one, the job waits."""
        self.entry_made: AttemptRecord | None = None
        self.stays = False
        """The wait is over already, so this process keeps the job for its next attempt."""
        self.ran_body = False
        self.told = False

    def perform(self, body: Body) -> Any:
        if self.job.replays:
            self.request.expires = None
        try:
            if self.job.outcome:
                return outcomes.repeat(self.task, self.job.outcome)
            result = self._halt_before_body() or self._attempt(body)
            return self._suspend(result) if isinstance(result, Halt) else self._succeed(result)
        finally:
            self.descend()

    def descend(self) -> None:
        """From here on, what is published is a successor or an errback."""
        # A job succeeds once, but may die again after each replay.
        origin = (self.job.id, str(self.ending), 0 if self.ending is State.SUCCEEDED else self.job.replays)
        publishing.lineage.set(publishing.Lineage(origin) if self.ending else None)

    def fail_outside_body(self, error: Exception) -> bool:
        """Decide on an error of the tracer's own, and say whether it is now the job's failure."""
        self.request = self.request or self.task.request
        if self.told or self.fenced or (self.entry_made and not self.ending):
            return False
        setback = self.classify(error, self.policy.override(retry_on=(), fail_on=()))
        if setback.verdict in (Verdict.TRANSIENT, Verdict.TIMEOUT):
            age = self.now() - (self.job.progress.started_at or self.now())
            after = min(_TELL_AGAIN_AFTER + age / 5, _TELL_AGAIN_WITHIN)
            wait = Wait(self.now() + after, f"Celery could not be told: {setback.why}", self.job.progress)
            self.ending = None
            entry = self.entry(Failure(Cause.TELLING, ""), wait, error, self.number, "")
            self._commit(Halt(wait, entry, error))
        elif self.ending in (None, State.SUCCEEDED):
            self.die_of(error, Reason.PERMANENT)
            return not self.fenced
        return False

    def die_of(self, error: Exception, reason: Reason) -> None:
        """Make a letter for a fault that is not the body's."""
        completed = self.ending is State.SUCCEEDED
        why = (
            "the body completed, but its result could not be passed on"
            if completed
            else "the body could not start"
        )
        death = GiveUp(reason, why, self.job.progress)
        entry = self.entry(Failure(Cause.ERROR, why), death, error, self.number, "")
        self._commit(Halt(death, entry, error), completed)

    def _halt_before_body(self) -> Halt | None:
        noted = self.job.interruption
        if noted and not noted.step:
            self.job.interruption = None
            return self._halt_after(noted)
        if cutoff := cutoff_before(self.now(), self.job.progress, self.policy):
            return self.halt(
                Failure(Cause.TIMEOUT if noted else Cause.ERROR, cutoff.why, fatal=cutoff.reason)
            )
        return None

    def _halt_after(self, noted: Interruption) -> Halt:
        timed_out = noted.cause is Cause.TIMEOUT
        error = TimeLimitExceeded(noted.why) if timed_out else WorkerLostError(noted.why)
        error.__cause__ = RemoteTraceback(noted.stack) if noted.stack else None
        # A task that asked for no second run after a crash gets none after a cold shutdown either.
        runs_once = not self.task.follows_policy and self.policy.max_crashes == 1
        once_only = runs_once and noted.cause is Cause.SHUTDOWN
        verdict, fatal = Verdict.TIMEOUT if timed_out else None, Reason.CRASHED if once_only else None
        return self.halt(Failure(noted.cause, noted.why, verdict, fatal=fatal), error)

    def _attempt(self, body: Body) -> Any:
        self.ran_body = True
        try:
            return self.attempt(body)
        except (Ignore, Retry):
            self._conclude(outcomes.IGNORED)
            raise

    def _succeed(self, result: object) -> object:
        self.ending, request = State.SUCCEEDED, self.request
        stored = not (request.ignore_result or isinstance(self.task.backend, DisabledBackend))
        needed = bool(stored or request.chain or request.callbacks or request.chord)
        # With nothing to tell, the outcome and its telling are one write, which the parent makes in a batch.
        if needed or self._has_success_hooks():
            try:
                self._conclude(outcomes.of_result(self.task, result, needed=needed))
            except EncodeError as error:
                self.die_of(error, Reason.PERMANENT)
                self._unless_fenced()
                raise
        return result

    def _has_success_hooks(self) -> bool:
        hooked = guards.overrides(self.task, "on_success") or guards.overrides(self.task, "after_return")
        return hooked or bool(signals.task_success.receivers)

    def _conclude(self, outcome: Outcome) -> None:
        self._write(self.ledger.jobs.conclude, outcome)
        self._unless_fenced()
        self.ending = outcome.state

    def _suspend(self, halt: Halt) -> NoReturn:
        if not self.fenced:
            self._commit(halt)
        self._unless_fenced()
        if self.ending or isinstance(halt.error, Reject):
            raise halt.final_error
        # The text stands in for the error's frames, which Celery would otherwise copy and format again.
        text = RemoteTraceback(halt.entry.failure.traceback)
        raise Retry(halt.entry.why, exc=halt.error or Retry(halt.entry.why)) from text

    def _commit(self, halt: Halt, completed: bool = False) -> None:
        self.job.progress, self.entry_made = halt.decision.progress, halt.entry
        if isinstance(halt.decision, GiveUp):
            self._commit_death(halt, halt.decision, completed)
        elif not self.held:
            self._commit_wait(halt, halt.decision)
            self._announce(job_retrying, halt.entry.cause, halt.entry)

    def _commit_wait(self, halt: Halt, wait: Wait) -> None:
        has_time = time.monotonic() < self._stay_until or not self.ran_body
        must_go_out = halt.message or self.policy.release_per_second or halt.entry.cause not in _MAY_STAY
        self.stays = has_time and wait.until <= self.now() and not must_go_out
        if self.stays:
            self._write(self.ledger.jobs.again, halt.entry, halt.checkpoint)
            return
        if halt.message:
            self._adopt(halt.message)
        self._write(self.ledger.jobs.wait, halt.entry, halt.message, halt.checkpoint)

    def _commit_death(self, halt: Halt, death: GiveUp, completed: bool) -> None:
        error = halt.final_error
        failure = halt.entry.failure if halt.error else self.describe(error)
        self.entry_made = entry = halt.entry._replace(failure=failure)
        stored = outcomes.of_error(error, failure.error_message)
        ran_out = error is self.turn.refusal or (
            death.reason not in (Reason.PERMANENT, Reason.UNKNOWN_ERROR) and self.policy.max_attempts > 1
        )
        needs_letter = ran_out or completed or death.reason is Reason.CRASHED
        if isinstance(error, tuple(self.task.throws)) and not needs_letter:
            self.ending = State.FAILED
            self._write(self.ledger.jobs.again, entry)
            self._write(self.ledger.jobs.conclude, Outcome(State.FAILED, stored))
            return
        self.ending = State.DEAD
        errbacks = bool(self.request.errbacks or self.request.chord)
        self._write(self.ledger.jobs.bury, entry, Death(death.reason, stored, errbacks, completed))
        self._announce(job_dead, death.reason, entry)

    def _adopt(self, message: Message) -> None:
        """Follow a `retry()` that changed the arguments, the queue or the expiry."""
        shown = describe.arguments(describe.for_show(self.task, outbox.call_of(message)))
        self.job.labels = self.job.labels._replace(queue=message.queue, arguments=shown)
        expires_at = publishing.moment_of(self.task.app, message.headers.get("expires"))
        self.job.progress = replace(self.job.progress, expires_at=expires_at)

    def _write(self, write: Callable[..., bool], *values: object) -> None:
        self.fenced = self.fenced or not retry_until_available(write, self.job, *values)

    def _unless_fenced(self) -> None:
        if self.fenced:
            self.ending = None
            raise Ignore("the job was cancelled or taken over")

    def _announce(self, signal: Any, reason: str, entry: AttemptRecord) -> None:
        if not self.fenced:
            announce(signal, Event.of(self.job, str(reason), entry))
