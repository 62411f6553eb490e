"""Eager mode: every attempt at once, under the code's policy, with no database."""

from contextvars import ContextVar
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals
from celery.exceptions import Reject, Retry

from celery_resilient.core import clock
from celery_resilient.core.decision import Wait
from celery_resilient.errors import GaveUp
from celery_resilient.execution import executor
from celery_resilient.execution.context import Body, JobContext, Stop

_MOST_ATTEMPTS = 100_000

_retried: ContextVar[JobContext | None] = ContextVar("retried", default=None)


class EagerContext(JobContext):
    waits = True
    _skipped = 0.0
    _attempts = 0

    def run(self, body: Body) -> Any:
        """Run the job to its end, inside the one call that Celery's eager tracer makes."""
        return keeping_steps(self, lambda: executor.execute(self, lambda: self._run_attempt(body)))

    def now(self) -> float:
        """Waits take no time, but count towards a deadline as they would on a worker."""
        return clock.now() + self._skipped

    def wait_in_place(self) -> bool:
        stop = self.attempt.stopped
        if not (stop and isinstance(stop.decision, Wait)):
            return False
        self._attempts += 1
        if self._attempts >= _MOST_ATTEMPTS:
            raise GaveUp(f"the job still waits after {_MOST_ATTEMPTS:,} runs in eager mode")
        self._skipped += max(stop.decision.until - self.now(), 0)
        if stop.checkpoint:
            self.checkpoints[stop.checkpoint.key] = stop.checkpoint
        return True

    def _run_attempt(self, body: Body) -> Any:
        self.attempt.entered = True
        try:
            return executor.run_attempt(self, body)
        except (Retry, Reject):
            stop = self.attempt.stopped
            if not (stop and isinstance(stop.decision, Wait)):
                raise
        return self._call_retry_hooks(stop)

    def _call_retry_hooks(self, stop: Stop) -> None:
        retry = Retry(stop.record.why, exc=stop.final_error, is_eager=True)
        try:
            raise retry
        except Retry:
            einfo = ExceptionInfo()
        self.task.on_retry(retry.exc, self.request.id, self.request.args, self.request.kwargs, einfo)
        signals.task_retry.send(sender=self.task, request=self.request, reason=retry, einfo=einfo)


def keeping_steps(context: JobContext, body: Body) -> Any:
    """Run the body with the steps of the previous run, if Celery applies the task anew for a `retry()`."""
    if (earlier := _retried.get()) and earlier.job.id == context.job.id:
        context.checkpoints.update(earlier.checkpoints)
    _retried.set(None)
    try:
        result = body()
    except Retry:
        _retried.set(context)
        raise
    if isinstance(result, Retry):
        _retried.set(context)
    return result
