"""The context of a job whose policies, breakers and steps live in the ledger."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from celery import Task

from celery_resilient.core.breaker import Admission
from celery_resilient.core.checkpoints import Checkpoint
from celery_resilient.core.decision import Cause, Wait
from celery_resilient.core.encryption import MissingKey
from celery_resilient.core.message import Message
from celery_resilient.core.records import AttemptRecord, Job, ProgressReport
from celery_resilient.core.text import LONGEST_LABEL
from celery_resilient.errors import StepError
from celery_resilient.execution import describe, error_text, missing_keys
from celery_resilient.execution.calls import Call
from celery_resilient.execution.context import JobContext, Stop, current_step
from celery_resilient.execution.reporting import Reporter
from celery_resilient.ledger import ledger
from celery_resilient.masking import MASK
from celery_resilient.outages import retry_until_available
from celery_resilient.policy import Policy
from celery_resilient.signals import Event, announce, job_retrying


class DurableContext(JobContext):
    """What `ClaimedContext` and `InlineContext` share: gates, checkpoints and progress in the ledger."""

    durable = waits = True

    def __init__(self, task: Task, job: Job, message: Message) -> None:
        super().__init__(task, job, None)
        self.ledger, self.message = ledger(), message
        self._may_be_rolled_back: list[Checkpoint] = []
        self._probing: set[str] = set()
        self._reporter: Reporter | None = None

    @property
    def call(self) -> Call:
        self._call = self._call or describe.call_of(self.message)
        return self._call

    def reschedule(self, stop: Stop) -> None:
        """Give the job up until its next attempt, following a `retry()` that changed its message."""
        job, message = self.job, stop.message
        if stop.gate and stop.checkpoint:
            hold = self.ledger.workflows.hold
            self.fenced = not retry_until_available(hold, job, stop.record, stop.checkpoint, stop.gate)
            return
        if message:
            changed = describe.job_of(self.task.app, job.id, message, self.task, describe.call_of(message))
            # It keeps its tenant and its turn, whatever its new arguments are.
            kept = {name: getattr(job.labels, name) for name in ("grouping", "tenant", "line")}
            job.labels = changed.labels._replace(via_broker=self.would_leave_ledger(message), **kept)
            job.progress = replace(job.progress, expires_at=changed.progress.expires_at)
        packed = message and message.pack()
        self.fenced = not retry_until_available(
            self.ledger.jobs.reschedule, job, stop.record, stop.checkpoint, packed
        )

    def would_leave_ledger(self, retried: Message) -> bool:
        """Whether a `retry()` has given the job a new route that only the broker can follow."""
        return retried.needs_broker and (retried.route, retried.queue) != (
            self.message.route,
            self.message.queue,
        )

    def report(self, report: ProgressReport) -> None:
        if self._reporter is None:
            in_background = not self.job.inline and self.ledger.storage.has_own_connections()
            self._reporter = Reporter(self._write_report, in_background=in_background)
        self._reporter.note(report)

    def announce_wait(self, record: AttemptRecord) -> None:
        if not self.fenced:
            announce(job_retrying, Event.of(self.job, str(record.cause), record))

    def refresh_controls(self) -> None:
        self.ledger.controls.refresh()
        self._policy = None

    def effective(self, policy: Policy) -> Policy:
        return self.ledger.controls.effective(policy)

    def pass_gate(self, policy: Policy) -> None:
        cause = self.ledger.gates.obstacle(self.job.labels, policy)
        if cause is None or self.open_transactions():
            return
        is_pause = cause is Cause.PAUSE
        why = "held by a pause" if is_pause else f"held: the breaker of policy {policy.name!r} is open"
        wait = Wait(float("inf"), why, self.job.progress)
        record = self.attempt_record(cause, wait, None, self.number, current_step.get() or "")._replace(
            until=None
        )
        admission = retry_until_available(self.ledger.gates.admit, self.job, policy, record, self.deadline)
        if admission is Admission.PROBE:
            self._probing.add(policy.name)
        elif admission is not Admission.FREE:
            self.fenced = admission is Admission.FENCED
            self.stop(Stop(wait, record, is_recorded=True))

    def failed_under(self, policy: Policy) -> bool:
        self._probing.discard(policy.name)
        return bool(policy.breaker) and retry_until_available(self.ledger.gates.failed, self.job, policy)

    def succeeded_under(self, policy: Policy) -> None:
        if policy.name in self._probing:
            self._probing.discard(policy.name)
            retry_until_available(self.ledger.gates.passed, self.job, policy)

    def load_checkpoints(self) -> list[Checkpoint]:
        with self.decrypting():
            return retry_until_available(self.ledger.steps.load, self.job) if self.job.resumed else []

    @contextmanager
    def decrypting(self) -> Iterator[None]:
        """Leave the job to another worker if the block reads a value whose key this process lacks."""
        try:
            yield
        except MissingKey as missing:
            retry_until_available(missing_keys.relabel, self.job, missing.key_id)
            why = f"waits for a worker that has encryption key {missing.key_id}"
            wait = Wait(self.now(), why, self.job.progress)
            self.stop(Stop(wait, self.attempt_record(Cause.REQUEUE, wait, None, self.number)))

    def save(
        self, checkpoint: Checkpoint, policy: Policy | None = None, record: AttemptRecord | None = None
    ) -> None:
        # The body's transaction may hold the job's row, and a second connection would wait for it for ever.
        with self.ledger.storage.joined() if record and self.open_transactions() else nullcontext():
            if record:
                saved = retry_until_available(self.ledger.jobs.record_attempt, self.job, record, checkpoint)
            else:
                saved = retry_until_available(self.ledger.steps.save, self.job, checkpoint, policy)
        self.require_held(saved)
        if record and self.open_transactions():
            self._may_be_rolled_back.append(checkpoint)
        if self.job.progress.crashes and not record:
            self.job.progress = replace(self.job.progress, crashes=0)

    def before_step(self, key: str, *, atomic: bool) -> None:
        """Save again a failed step whose record `StepFailed` may have rolled back on its way out."""
        while self._may_be_rolled_back and not self.open_transactions():
            self.save(self._may_be_rolled_back.pop())

    def open_transactions(self) -> list[str]:
        return self.ledger.storage.open_transactions()

    @contextmanager
    def atomically(self, step: str) -> Iterator[None]:
        storage = self.ledger.storage
        if others := [alias for alias in self.open_transactions() if alias != storage.alias()]:
            raise StepError(
                f"step {step!r} cannot be atomic: its transaction is on database {others[0]!r}, "
                f"and the ledger is on {storage.alias()!r}"
            )
        with storage.atomic(), storage.joined():
            yield

    def _write_report(self, report: ProgressReport) -> None:
        note = MASK if report.note and self.secrets.exist else error_text.shown(report.note, LONGEST_LABEL)
        self.ledger.queue.report(self.job, report._replace(note=note))
