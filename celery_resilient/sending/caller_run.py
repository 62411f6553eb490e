"""One try of a job in its caller's thread, and perhaps in its transaction."""

import inspect
import random
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn, TypeVar

from celery import Task
from celery.exceptions import Ignore, Retry
from django.db import transaction

from celery_resilient.core.decision import Cause, Decision, Failure, GiveUp, Progress, Reason, Wait
from celery_resilient.core.message import Message
from celery_resilient.core.records import AttemptRecord, Checkpoint, Job, Parcel
from celery_resilient.durable import DurableRun
from celery_resilient.execution import describe
from celery_resilient.ledger import LedgerUnavailable
from celery_resilient.policy import Policy
from celery_resilient.run import Body, Halt

T = TypeVar("T")

_PRESUMED_DEAD_AFTER = 600.0
"""A caller has no heartbeat. A worker takes over its job after this long without a write."""


class CallerRun(DurableRun):
    def __init__(self, task: Task, job: Job, call: describe.Call, message: Message) -> None:
        super().__init__(task, job, call, message)
        self.halted: Halt | None = None
        self._transactions = self.open_transactions()
        self._least_pause: float | None = None

    def perform(self, body: Body) -> Any:
        # Eager to the signals around the body, or a worker's would close the caller's connection.
        self.request.update(self.message.headers, is_eager=False, retries=self.number - 1, delivery_info={})
        try:
            result = self.attempt(lambda: self._in_savepoints(body))
        except Retry:
            raise Ignore from None  # A base class has published its own retry.
        finally:
            self.request.is_eager = True
        if not isinstance(result, Halt):
            return result
        self.halted = halt = self._final(result) if self.has_broken_transaction else result
        if isinstance(halt.decision, GiveUp):
            raise halt.final_error
        raise Retry(halt.entry.why, exc=halt.final_error)

    def pause_within(self, longest: float | None) -> float | None:
        """How long to wait for another try here. None if the job must go to the background."""
        entry, least = self.halted and self.halted.entry, self._least_pause
        if not entry or entry.cause is not Cause.ERROR or longest is None or least is None or least > longest:
            return None
        return max(min(longest * random.uniform(0.5, 1), (entry.until or 0) - self.now()), least)

    def hold(self) -> int:
        """Have the job in the ledger, and return its generation, or 0 if it is no longer ours."""
        silence = max(_PRESUMED_DEAD_AFTER, 2 * (self.policy.timeout or 0))
        self.job.resumed = True
        return self.ledger.outbox.hold(Parcel(self.job, self.message, self.now() + silence, Cause.CRASH))

    @property
    def has_broken_transaction(self) -> bool:
        """As after a deadlock on MySQL, which rolls back more than the savepoint."""
        return any(transaction.get_rollback(alias) for alias in self._transactions)

    def decide(self, setback: Failure, progress: Progress, policy: Policy) -> Decision:
        decision = super().decide(setback, progress, policy)
        # The last attempt is kept for the background, where its failure makes a letter.
        has_spare = decision.progress.failures + 1 < policy.max_attempts
        self._least_pause = (setback.after or 0) if has_spare else None
        return decision

    def within_limit(self, policy: Policy, function: Callable[[], T], step: str = "") -> T:
        """The thread is not ours to interrupt."""
        return function()

    def before_step(self, key: str, *, atomic: bool) -> None:
        super().before_step(key, atomic=atomic)
        if self._transactions and (not atomic or self._transactions != [self.ledger.storage.alias()]):
            self._leave(Cause.REQUEUE, f"step {key!r} cannot run in the caller's transaction")

    def pass_gate(self, policy: Policy) -> None:
        if cause := self.ledger.gates.obstacle(self.job.labels, policy):
            self._leave(Cause.REQUEUE, f"a {cause} keeps it from running in the caller")
        if self._transactions and inspect.iscoroutinefunction(inspect.unwrap(self.task.run)):
            self._leave(Cause.REQUEUE, "an async body cannot share the caller's transaction")

    def failed_under(self, policy: Policy) -> bool:
        # On the ledger's own connection: the caller's would keep the breaker locked until its commit.
        if policy.breaker:
            with suppress(LedgerUnavailable):
                self.ledger.gates.failed(self.job, policy)
        return False

    def catch_up(self) -> None:
        with self.ledger.storage.joined():
            super().catch_up()

    def load_checkpoints(self) -> list[Checkpoint]:
        with self.ledger.storage.joined():
            return super().load_checkpoints()

    def save(
        self, checkpoint: Checkpoint, policy: Policy | None = None, entry: AttemptRecord | None = None
    ) -> None:
        with self.ledger.storage.joined(), self.ledger.storage.atomic():
            self.hold()
            super().save(checkpoint, policy, entry)

    def _in_savepoints(self, body: Body) -> Any:
        with ExitStack() as savepoints:
            for alias in self._transactions:
                savepoints.enter_context(transaction.atomic(alias))
            try:
                return body()
            except Ignore:
                savepoints.close()  # It is no failure, so its writes stay.
                raise

    def _leave(self, cause: Cause, why: str) -> NoReturn:
        wait = Wait(self.now(), why, self.job.progress)
        self.stop(Halt(wait, self.entry(Failure(cause, why), wait, None, self.number, "")))

    def _final(self, halt: Halt) -> Halt:
        return Halt(GiveUp(Reason.PERMANENT, halt.entry.why, halt.decision.progress), halt.entry, halt.error)
