"""A run whose policies, breakers and steps live in the ledger."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NoReturn

from celery import Task
from celery.exceptions import Retry
from kombu.serialization import registry

from celery_resilient import publishing
from celery_resilient.core.decision import Cause, Failure, Wait, deadline_of
from celery_resilient.core.message import Message
from celery_resilient.core.records import Admission, AttemptRecord, Checkpoint, Job
from celery_resilient.errors import StepError
from celery_resilient.execution import describe
from celery_resilient.ledger import ledger
from celery_resilient.outages import retry_until_available
from celery_resilient.policy import Policy
from celery_resilient.run import Halt, Run, current_step

_LINKS = frozenset(("link", "link_error", "chain", "chord", "serializer"))


class DurableRun(Run):
    durable = waits = True

    def __init__(self, task: Task, job: Job, call: describe.Call, message: Message) -> None:
        super().__init__(task, job, call)
        self.ledger, self.message = ledger(), message
        self.held = False
        self.fenced = False
        """Another holder has the job, or it was cancelled. Nothing more may be written or told."""
        self._may_be_rolled_back: list[Checkpoint] = []
        self._probing: set[str] = set()

    def catch_up(self) -> None:
        self.ledger.controls.refresh()

    def effective(self, policy: Policy) -> Policy:
        return self.ledger.controls.effective(policy)

    def pass_gate(self, policy: Policy) -> None:
        cause = self.ledger.gates.obstacle(self.job.labels, policy)
        if cause is None or self.open_transactions():
            return
        is_pause = cause is Cause.PAUSE
        why = "held by a pause" if is_pause else f"held: the breaker of policy {policy.name!r} is open"
        wait = Wait(float("inf"), why, self.job.progress)
        entry = self.entry(Failure(cause, why), wait, None, self.number, current_step.get() or "")
        entry = entry._replace(until=None)
        deadline = deadline_of(self.job.progress, self.policy)
        admission = retry_until_available(self.ledger.gates.admit, self.job, policy, entry, deadline)
        if admission is Admission.PROBE:
            self._probing.add(policy.name)
        elif admission is not Admission.FREE:
            self.held, self.fenced = admission is Admission.HELD, admission is Admission.FENCED
            self.stop(Halt(wait, entry))

    def failed_under(self, policy: Policy) -> bool:
        self._probing.discard(policy.name)
        return bool(policy.breaker) and retry_until_available(self.ledger.gates.failed, self.job, policy)

    def succeeded_under(self, policy: Policy) -> None:
        if policy.name in self._probing:
            self._probing.discard(policy.name)
            retry_until_available(self.ledger.gates.passed, self.job, policy)

    def load_checkpoints(self) -> list[Checkpoint]:
        return retry_until_available(self.ledger.steps.load, self.job) if self.job.resumed else []

    def save(
        self, checkpoint: Checkpoint, policy: Policy | None = None, entry: AttemptRecord | None = None
    ) -> None:
        # The body's transaction may hold the job's row, and a second connection would wait for it for ever.
        with self.ledger.storage.joined() if entry and self.open_transactions() else nullcontext():
            if entry:
                saved = retry_until_available(self.ledger.jobs.again, self.job, entry, checkpoint)
            else:
                saved = retry_until_available(self.ledger.steps.save, self.job, checkpoint, policy)
        if not saved:
            self._give_way()
        if entry and self.open_transactions():
            self._may_be_rolled_back.append(checkpoint)
        if self.job.progress.crashes and not entry:
            self.job.progress = replace(self.job.progress, crashes=0)

    def before_step(self, key: str, *, atomic: bool) -> None:
        """`StepFailed` may have rolled back its own record, on which the next step builds."""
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

    def rewritten(self, retry: Retry, *, arguments: bool, options: dict[str, Any]) -> Message | None:
        """Celery rebuilds a message from what the body may have changed, so take only what was asked for."""
        if not (arguments or options):
            return None
        sent, signature = self.message, retry.sig.clone()
        defaults = {"serializer": _serializer_of(sent, self.task), "compression": sent.compression}
        unscheduled = signature.options | defaults | options | {"countdown": None, "eta": None}
        ignore_result = bool(unscheduled.pop("ignore_result", False))
        unscheduled.pop("is_eager", None)
        [rebuilt] = publishing.catch(
            self.task.apply_async,
            args=signature.args,
            kwargs=signature.kwargs,
            ignore_result=ignore_result,
            **unscheduled,
        )[1]
        if not options.keys() & {"queue", "exchange", "routing_key"}:
            rebuilt = rebuilt._replace(queue=sent.queue)
        if not arguments:
            shown = {
                name: sent.headers.get(name) for name in ("argsrepr", "kwargsrepr") if name not in options
            }
            rebuilt = rebuilt.with_headers(**shown)
        return rebuilt if arguments or options.keys() & _LINKS else rebuilt._replace(body=sent.body)

    def _give_way(self) -> NoReturn:
        self.fenced = True
        self.stop(self.halt(Failure(Cause.SHUTDOWN, "the job was cancelled or taken over")))


def _serializer_of(message: Message, task: Task) -> str:
    return str(registry.type_to_name.get(message.content_type, task.serializer))
