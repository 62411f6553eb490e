"""The context of a job that runs in its caller's thread under `now()`, and perhaps in its transaction."""

import inspect
import logging
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from time import sleep
from typing import Any, NoReturn, TypeVar

from celery import Task
from celery.exceptions import Ignore
from django.db import Error, connections, transaction

from celery_resilient.core.checkpoints import Checkpoint
from celery_resilient.core.decision import Cause, Decision, Failure, GiveUp, Progress, Reason, Wait
from celery_resilient.core.message import Message
from celery_resilient.core.records import AttemptRecord, Finished, Job, NewJob
from celery_resilient.core.states import State
from celery_resilient.core.workflows import Cancellation
from celery_resilient.execution import outcomes
from celery_resilient.execution.context import AttemptResult, Body, Stop, Success
from celery_resilient.execution.durable import DurableContext
from celery_resilient.ledger import transactions
from celery_resilient.policy import Policy

T = TypeVar("T")

logger = logging.getLogger("celery_resilient")

TAKE_OVER_AFTER = 600.0
"""Seconds without a sign of the caller after which a worker takes over its job."""

_PAUSES = (0.2, 0.6)
"""The longest wait before the second try, and before the third."""


class InlineContext(DurableContext):
    def __init__(self, task: Task, job: Job, message: Message) -> None:
        super().__init__(task, job, message)
        self.in_background = False
        """The job has been left to the workers."""
        self._transactions = self.open_transactions()
        self._pauses = iter(_PAUSES)
        self._least_pause: float | None = None
        self._left = threading.Event()
        self._kept_result: bytes | None = None
        self._renewer: threading.Thread | None = None

    @contextmanager
    def around_attempt(self) -> Iterator[None]:
        # Eager to the signals around the body, or a worker's would close the caller's connection.
        self.request.update(self.message.headers, is_eager=False, retries=self.number - 1, delivery_info={})
        try:
            yield
        finally:
            self.request.is_eager = True

    def call_body(self, body: Body) -> Any:
        """Call it in a savepoint of each open transaction, so that a failed try leaves no writes."""
        with ExitStack() as savepoints:
            for alias in self._transactions:
                savepoints.enter_context(transaction.atomic(alias))
            try:
                return body()
            except Ignore:
                savepoints.close()  # It is no failure, so its writes stay.
                raise

    def record(self, result: AttemptResult) -> AttemptResult:
        """Only settle what the result means. It is written after the task's hooks, which may raise too."""
        if isinstance(result, Success):
            if self.task.keep_result:
                with self.ledger.storage.joined():
                    self._kept_result = outcomes.of_result(
                        self.task, result.value, needed=False, kept=True
                    ).value
            return result._replace(raised=result.raised and Ignore())  # Celery would apply a `Retry` again.
        if self._has_broken_transaction:
            result = result._replace(
                decision=GiveUp(Reason.PERMANENT, result.record.why, result.decision.progress)
            )
        return super().record(result)

    def wait_in_place(self) -> bool:
        stop = self.attempt.stopped
        if stop is None or isinstance(stop.decision, GiveUp):
            return False
        if (pause := self._pause_after(stop)) is None:
            self.in_background = True
            transactions.write(partial(self._hand_over, stop))
            return False
        transactions.write(partial(self._record_try, stop, self.now() + pause))
        sleep(pause)
        return True

    def finish(self, state: State) -> None:
        """Record the job's end. The caller has the outcome, so a failure to do so is only logged."""
        if not self._has_broken_transaction:
            transactions.write(partial(self._finish, state))

    def leave(self) -> None:
        """Stop renewing the job: the caller is done with it."""
        self._left.set()

    def decide(self, failure: Failure, progress: Progress, policy: Policy) -> Decision:
        decision = super().decide(failure, progress, policy)
        # The last attempt is kept for the background, where its failure makes a letter.
        has_spare = decision.progress.failures + 1 < policy.max_attempts
        self._least_pause = (failure.after or 0) if has_spare else None
        return decision

    def within_limit(self, policy: Policy, function: Callable[[], T], step: str = "") -> T:
        """Call it with no limit: the thread is not ours to interrupt."""
        return function()

    def before_step(self, key: str, *, atomic: bool) -> None:
        super().before_step(key, atomic=atomic)
        if (
            self.job.labels.via_broker
        ):  # The worker that gets its message makes a new job, which has no steps.
            self._go_to_background(f"step {key!r} would not be kept on the way through the broker")
        if self._transactions and (not atomic or self._transactions != [self.ledger.storage.alias()]):
            self._go_to_background(f"step {key!r} cannot run in the caller's transaction")

    def is_cancel_requested(self, *, finish_interrupted: bool) -> bool:
        if self.job.resumed and not self._transactions:  # Otherwise nobody else can see the job.
            with self.ledger.storage.joined():
                found = self.ledger.cancelling.of(self.job)
            if found is not Cancellation.NONE:
                self._go_to_background("it was cancelled")
        return False

    def require_worker(self, why: str) -> None:
        self._go_to_background(why)

    def pass_gate(self, policy: Policy) -> None:
        if cause := self.ledger.gates.obstacle(self.job.labels, policy):
            self._go_to_background(f"a {cause} keeps it from running in the caller")
        if self.job.labels.line or self.policy.limits(with_tenant=self.job.labels.tenant is not None):
            self._go_to_background("a limited or ordered job does not run in its caller")
        if self._transactions and inspect.iscoroutinefunction(inspect.unwrap(self.task.run)):
            self._go_to_background("an async body cannot share the caller's transaction")

    def failed_under(self, policy: Policy) -> bool:
        def count() -> None:
            with suppress(Error), self.ledger.storage.joined():
                self.ledger.gates.failed(self.job, policy)

        if policy.breaker and self.ledger.storage.alias() in self._transactions:
            # The caller's transaction would keep the breaker locked until its commit.
            transaction.on_commit(count, self.ledger.storage.alias())
        elif policy.breaker:
            count()
        return False

    def refresh_controls(self) -> None:
        with self.ledger.storage.joined():
            super().refresh_controls()

    def load_checkpoints(self) -> list[Checkpoint]:
        with self.ledger.storage.joined():
            return super().load_checkpoints()

    def save(
        self, checkpoint: Checkpoint, policy: Policy | None = None, record: AttemptRecord | None = None
    ) -> None:
        with self.ledger.storage.joined(), self.ledger.storage.atomic():
            self._store()
            super().save(checkpoint, policy, record)

    @property
    def _has_broken_transaction(self) -> bool:
        """Whether a transaction of the caller's must be rolled back, as after a deadlock on MySQL."""
        return any(transaction.get_rollback(alias) for alias in self._transactions)

    def _pause_after(self, stop: Stop) -> float | None:
        """How long to wait for another try here. None if the job must go to the background."""
        longest, least = next(self._pauses, None), self._least_pause
        if stop.record.cause is not Cause.ERROR or longest is None or least is None or least > longest:
            return None
        return max(min(longest * random.uniform(0.5, 1), (stop.record.until or 0) - self.now()), least)

    def _store(self) -> bool:
        """Have the job in the ledger, and say whether it is still the caller's.

        A rollback may have undone it.
        """
        self.job.resumed, take_over_at = True, self.now() + TAKE_OVER_AFTER
        self.ledger.jobs.insert([NewJob(self.job, self.message.pack(), State.INLINE, take_over_at)])
        if not (self._renewer or self._transactions):
            self._renewer = threading.Thread(target=self._renew, name="resilient-inline", daemon=True)
            self._renewer.start()
        if self._reporter:
            self._reporter.flush()
        return self.ledger.queue.renew_inline(self.job, take_over_at)

    def _renew(self) -> None:
        """Keep a job whose step or try is long from being taken over. It connects only when there is one."""
        while not self._left.wait(TAKE_OVER_AFTER / 5):
            with suppress(Error), self.ledger.storage.joined():
                self.ledger.queue.renew_inline(self.job, self.now() + TAKE_OVER_AFTER)
            connections.close_all()

    def _record_try(self, stop: Stop, until: float | None) -> None:
        with self.ledger.storage.atomic():
            if self._store():
                self.ledger.jobs.record_attempt(self.job, stop.record._replace(until=until), stop.checkpoint)
                if stop.checkpoint:
                    self.checkpoints[stop.checkpoint.key] = stop.checkpoint

    def _hand_over(self, stop: Stop) -> None:
        with self.ledger.storage.atomic():
            if self._store():
                self.reschedule(stop)
        self.announce_wait(stop.record)

    def _finish(self, state: State) -> None:
        job, keep = self.job, self.policy.keep_succeeded
        counts = bool(self.policy.breaker) and state is State.SUCCEEDED
        try:
            with self.ledger.storage.atomic():
                if self.attempt.stopped:
                    self._record_try(self.attempt.stopped, None)
                result = self._kept_result if state is State.SUCCEEDED else None
                if not (job.resumed or result or self._reporter):
                    job.labels = job.labels._replace(arguments="", stamps=None)
                    self.ledger.jobs.insert([NewJob(job, None, state, self.now() + keep, for_breaker=counts)])
                elif self._store():
                    finished = Finished.of(
                        job, state, keep, has_steps=self.may_have_steps, for_breaker=counts
                    )
                    self.ledger.jobs.finish([finished._replace(keeps_result=bool(result), result=result)])
        except Error as error:
            logger.warning("The end of %s was not recorded: %s", job.labels.task_name, self.error_line(error))

    def _go_to_background(self, why: str) -> NoReturn:
        wait = Wait(self.now(), why, self.job.progress)
        self.stop(Stop(wait, self.attempt_record(Cause.REQUEUE, wait, None, self.number)))
