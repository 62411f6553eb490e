"""Eager mode: every attempt at once, under the code's policy, with no database."""

from contextvars import ContextVar
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals
from celery.exceptions import Retry

from celery_resilient.core import clock
from celery_resilient.core.decision import GiveUp
from celery_resilient.errors import GaveUp
from celery_resilient.run import Body, Halt, Run

_MOST_RUNS = 100_000

_retried: ContextVar[Run | None] = ContextVar("retried", default=None)


def keeping_steps(run: Run, body: Body) -> Any:
    """Celery answers an eager `retry()` by applying the task anew. That run gets this one's steps."""
    if (earlier := _retried.get()) and earlier.job.id == run.job.id:
        run.checkpoints.update(earlier.checkpoints)
    _retried.set(None)
    try:
        result = body()
    except Retry:
        _retried.set(run)
        raise
    if isinstance(result, Retry):
        _retried.set(run)
    return result


class EagerRun(Run):
    waits = True
    _skipped = 0.0

    def perform(self, body: Body) -> Any:
        return keeping_steps(self, lambda: self._to_the_end(body))

    def _to_the_end(self, body: Body) -> Any:
        for _ in range(_MOST_RUNS):
            halt = self.attempt(body)
            if not isinstance(halt, Halt):
                return halt
            if isinstance(halt.decision, GiveUp):
                raise halt.final_error
            self.job.progress = halt.decision.progress
            self._skipped += max(halt.decision.until - self.now(), 0)
            if halt.checkpoint:
                self.checkpoints[halt.checkpoint.key] = halt.checkpoint
            self._call_retry_hooks(halt)
        raise GaveUp(f"the job still waits after {_MOST_RUNS:,} runs in eager mode")

    def now(self) -> float:
        """Waits take no time, but count towards a deadline as they would on a worker."""
        return clock.now() + self._skipped

    def _call_retry_hooks(self, halt: Halt) -> None:
        retry = Retry(halt.entry.why, exc=halt.final_error, is_eager=True)
        try:
            raise retry
        except Retry:
            einfo = ExceptionInfo()
        self.task.on_retry(retry.exc, self.request.id, self.request.args, self.request.kwargs, einfo)
        signals.task_retry.send(sender=self.task, request=self.request, reason=retry, einfo=einfo)
