"""A claimed job in the worker's parent process: handing it to the pool, and what came of that.

A project's own `Request` class sits between the two classes here. `TrackedRequest` settles with the ledger
whatever that class does, and `_QuietRequest` keeps its `super()` calls from announcing a failure early or
twice.
"""

import logging
import math
import time
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import ref

from billiard.einfo import ExceptionInfo
from celery.app import app_or_default
from celery.exceptions import Reject, Retry, TaskRevokedError, Terminated, TimeLimitExceeded
from celery.utils.imports import symbol_by_name
from celery.worker import state
from celery.worker.request import Request

from celery_resilient.celery import events, interruptions, prefork_writes
from celery_resilient.celery.pool_entry import ExecuteOptions, Report, run_job
from celery_resilient.core import clock
from celery_resilient.core.decision import Cause
from celery_resilient.core.lanes import POLL
from celery_resilient.core.message import Message
from celery_resilient.core.records import AttemptRecord, Interruption, Job
from celery_resilient.core.states import State
from celery_resilient.execution import calls, hard_kill
from celery_resilient.execution.calls import Call
from celery_resilient.ledger import ledger
from celery_resilient.worker.services import Services

logger = logging.getLogger("celery_resilient")

_SOME_ERROR = SimpleNamespace(exception=Exception(), traceback="")
_LOOK_AGAIN_AFTER = 0.02
_TOO_LATE = Interruption(Cause.REQUEUE, "its process did not start it in time", unconfirmed=True)
_DECODED_IN_THE_CHILD: dict[str, Any] = {"args": (), "kwargs": {}}


class RequestHost(NamedTuple):
    """What a request needs of its worker."""

    worker: Any
    services: Services
    kill_reports: str | None
    """The folder in which a prefork child leaves its stack before a hard kill. No other pool has one."""
    on_free_slot: Callable[[], None]
    requests: dict[str, "TrackedRequest"]
    """By token, those that Celery has and that have not been settled."""

    @property
    def is_prefork(self) -> bool:
        return self.kill_reports is not None


@cache
def request_class(project: type[Request] | str) -> type[Request]:
    own = symbol_by_name(project)
    bases = (TrackedRequest, _QuietRequest) if own is Request else (TrackedRequest, own, _QuietRequest)
    return type("Request", bases, {"has_project_hooks": own is not Request})


class _QuietRequest(Request):
    ledger_decides = False
    """The ledger decides what happens next, so Celery must neither fail nor requeue the job."""

    def on_failure(self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False) -> None:
        if not self.ledger_decides:
            # The tracer has announced the failure. For a lost process Celery would do so again, or retry.
            is_rejection = isinstance(_error_of(exc_info), Reject)
            super().on_failure(exc_info if is_rejection else _SOME_ERROR, send_failed_event, return_ok)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if soft or not self.ledger_decides:
            super().on_timeout(soft, timeout)

    def on_retry(self, exc_info: Any) -> None:
        """Do nothing: `events.send_for` has sent the event, with the decision and a masked error."""


class TrackedRequest(Request):
    """Celery's request for a claimed job. It sends the job to the pool, and passes on the report."""

    has_project_hooks = False
    ledger_decides = False
    start_by = math.inf
    """By the monotonic clock, when a child must refuse the job: see `pipelining`."""
    _is_in_pool = _is_given_back = False
    _final_failure: AttemptRecord | None = None

    def __init_subclass__(cls) -> None:
        # Celery's last subclass shadows these two for speed.
        if cls.__module__ == Request.__module__:
            del cls.execute_using_pool, cls.on_success

    def __init__(self, message: Any, *args: Any, **kwargs: Any) -> None:
        self.host: RequestHost = message.host
        self.job: Job = message.job
        super().__init__(message, *args, **kwargs)
        call = Call(self.args, self.kwargs, self.argsrepr or None, self.kwargsrepr or None)
        shown = calls.for_show(self.task, call)
        self._argsrepr, self._kwargsrepr = shown.argsrepr, shown.kwargsrepr
        self._request_dict.update(argsrepr=self._argsrepr, kwargsrepr=self._kwargsrepr)
        self._eta = None  # It has waited for that in the ledger.
        self.host.requests[self.job.token] = self

    @property
    def is_next_job(self) -> bool:
        """Whether it waits in the pipe of a child that runs another job, as far as this process has read."""
        return self.start_by < math.inf and not self.time_start

    def execute_using_pool(self, pool: Any, **_kwargs: Any) -> Any:
        if self.job.token not in self.host.requests or self.revoked():
            state.task_ready(self)
            raise TaskRevokedError(self.id)
        result = self.send_to(pool)
        if self.host.is_prefork and (hub := self.host.worker.consumer.hub):
            prefork_writes.write_now(pool, hub)
        return result

    def send_to(self, pool: Any) -> Any:
        """Add the job to the pool's own queue."""
        host, limits = self.host, interruptions.celery_limits(self, self.host.worker)
        # Protocol 1 has no body to decode afresh for each attempt.
        in_place = bool(self.content_type) and not (limits.apply or self.task.rate_limit)
        options = (host.services.fetcher.revision, in_place, host.kill_reports, self.has_project_hooks)
        fields = self.request_dict | _DECODED_IN_THE_CHILD
        payload = (self.body, self.content_type, self.content_encoding)
        self._is_in_pool = True
        result = pool.apply_async(
            _run_job,
            # Plain tuples are much quicker to pickle than named ones.
            args=(self.type, self.job, tuple(self.message.stored), fields, payload, options, self.start_by),
            accept_callback=self.on_accepted,
            timeout_callback=self.on_timeout,
            callback=self.on_success,
            error_callback=self.on_failure,
            soft_timeout=limits.soft,
            timeout=limits.hard,
            correlation_id=self.id,
        )
        self._apply_result = result and ref(result)
        return result

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        if self._is_given_back or time_accepted > self.start_by:
            self.give_back()
            return
        self.host.services.writer.started(self.job)
        super().on_accepted(pid, time_accepted)

    def on_success(self, report: Any, **_kwargs: Any) -> None:
        if report is None:
            self._refused()
            return
        if not isinstance(report, Report):
            # An error around the job, or how the threads and gevent pools report a `sys.exit` or a kill.
            self._interrupted(_error_of(report) if isinstance(report, ExceptionInfo) else Terminated())
            return
        # First, so that an error in a project's hook or in sending an event cannot lose the outcome.
        if self._settle():
            self._pass_to_services(report)
        try:
            events.send_for(self, report)
            if report.einfo or report.failure:
                self._pass_on_failure(report)
        finally:
            state.task_ready(self)
            self.host.on_free_slot()

    def on_failure(self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False) -> None:
        if not self._is_given_back:
            self._interrupted(_error_of(exc_info))
            super().on_failure(exc_info, send_failed_event=send_failed_event, return_ok=return_ok)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self._interrupted(TimeLimitExceeded(timeout))
        super().on_timeout(soft, timeout)

    def terminate(self, pool: Any, signal: Any = None) -> None:
        """Terminate the job once its child has no next job, which the signal might cut short instead."""
        if self.job.token not in self.host.requests:
            return
        next_jobs = [each for each in tuple(self.host.requests.values()) if each.is_next_job]
        if self.time_start and any(map(self._shares_child_with, next_jobs)):
            self.host.worker.consumer.hub.call_later(_LOOK_AGAIN_AFTER, self.terminate, pool, signal)
        else:
            super().terminate(pool, signal)

    def cancel(self, pool: Any, *args: Any, **kwargs: Any) -> None:
        # Celery raises on a pool that cannot stop a body, and on the solo pool it raises inside that body.
        if interruptions.can_stop_bodies(pool) and not self._already_cancelled:
            super().cancel(pool, *args, **kwargs)

    def revoked(self) -> bool:
        """Whether Celery is to discard the job as revoked or expired.

        A replay goes past an old revocation, and a job that has its outcome is past revoking.
        """
        return not (self.job.replays or self.job.outcome) and super().revoked()

    def maybe_expire(self) -> bool:
        return self.job.progress.has_expired_unstarted(clock.now())

    def acknowledge(self) -> None:
        """Do nothing. Celery takes an `acks_late` request that is not acked for one that it may cancel."""

    def send_event(self, type: str, **fields: Any) -> None:  # noqa: A002
        if self._final_failure and "exception" in fields:
            fields |= events.failure_fields(self._final_failure)
        super().send_event(type, **fields)

    def abandon(self) -> None:
        """Forget a request that could not be handed to the pool."""
        self._settle()
        state.task_ready(self)
        if self._is_in_pool and self.host.worker.semaphore:
            self.host.worker.semaphore.release()

    def give_back_if_dropped(self) -> None:
        """Give the job back if Celery has dropped it before any child received it."""
        is_with_a_child = self._is_in_pool and not (self.host.is_prefork and interruptions.was_flushed(self))
        if not (self.time_start or is_with_a_child):
            self.give_back()

    def give_back(self) -> None:
        """Return to the ledger a job that has not started here, and never will."""
        if self._settle():
            self._is_given_back = True
            state.task_ready(self)
            self.host.services.fetcher.give_back(self.job)

    def _settle(self) -> bool:
        """Take on the duty of making the job's last write. Only the first caller gets True."""
        return self.host.requests.pop(self.job.token, None) is not None

    def _shares_child_with(self, other: Request) -> bool:
        return interruptions.child_of(other) is interruptions.child_of(self)

    def _refused(self) -> None:
        """Return a job that its child acknowledged in time, and then refused. Its start may be recorded."""
        if self._settle():
            state.task_ready(self)
            services = self.host.services
            services.writer.call_for(self.job, interruptions.rescue, self.job, _TOO_LATE, None, None)
            services.writer.call(services.fetcher.poll_soon)
        self.host.on_free_slot()

    def _pass_to_services(self, report: Report) -> None:
        services, policy = self.host.services, self.task.code_policy.name if self.task.follows_policy else ""
        services.writer.ended(self.job.token, report.finished)
        if self.job.keeps_others_waiting and not services.fetcher.has_claims:
            services.writer.flush_finished()
        if self.job.parent_id and not (services.fetcher.has_claims or services.fetcher.has_due_jobs()):
            # With nothing else to run, its parent or its siblings should not have to wait for a poll.
            services.writer.flush_finished()
            services.writer.call(services.fetcher.poll_soon)
        for record in report.waits:
            services.stats.note(policy, record.cause)
        if report.finished:
            services.stats.note(policy, report.finished.state)
        elif report.waits and _may_end_soon(report.waits[-1]):
            services.fetcher.poll_soon()

    def _pass_on_failure(self, report: Report) -> None:
        """Let Celery handle the failure in its own way: the project's hooks, rejection and the event."""
        einfo = report.einfo or _SOME_ERROR
        error = _error_of(einfo)
        failed = report.finished and report.finished.state is not State.SUCCEEDED
        self._final_failure, self.ledger_decides = report.failure, not failed or isinstance(error, Retry)
        self.acknowledged = not isinstance(error, Reject)
        super().on_failure(einfo, return_ok=True)
        if isinstance(error, Retry) and report.waits:
            self.on_retry(einfo)

    def _interrupted(self, error: BaseException) -> None:
        self.ledger_decides = True
        state.task_ready(self)
        services, folder, child = (
            self.host.services,
            self.host.kill_reports,
            interruptions.dying_child(self, error),
        )
        if self._settle():
            interruption = interruptions.read(self, error)
            services.writer.call_for(self.job, interruptions.rescue, self.job, interruption, folder, child)
            services.writer.call(services.fetcher.poll_soon)
        elif folder and child:  # It was terminated by a revocation, and its subprocesses must end too.
            services.writer.call(hard_kill.kill_report, folder, child)
        self.host.on_free_slot()

    def _announce_revoked(self, reason: str, terminated: bool, signum: Any, expired: bool) -> None:
        is_mine = self._settle()
        try:
            super()._announce_revoked(reason, terminated, signum, expired)
        finally:
            # Second, so that the result backend knows of every job that the ledger shows as cancelled.
            if is_mine:
                self.host.services.writer.call_for(self.job, ledger().revocations.revoke_claimed, self.job)

    def _announce_cancelled(self, *_args: Any, **_kwargs: Any) -> None:
        state.task_ready(self)
        self._already_cancelled = True
        self.send_event("task-cancelled")


def _run_job(
    task_name: str,
    job: Job,
    message: Any,
    request: dict[str, Any],
    payload: Any,
    options: Any,
    start_by: float,
) -> Report | ExceptionInfo | None:
    """Run the job, or return None if it is too late for that.

    Any error is returned, because one that escaped would end a solo worker, or pass unseen.
    """
    if time.monotonic() > start_by:
        return None
    try:
        ledger().storage.use_own_connections()  # A child that was spawned has not inherited that.
        task = app_or_default().tasks[task_name]
        return run_job(task, job, Message._make(message), request, payload, ExecuteOptions._make(options))
    except Exception:
        logger.exception("A job could not be run")
        return ExceptionInfo()


def _may_end_soon(wait: AttemptRecord) -> bool:
    """Whether the job, or its children, may be due before the next poll."""
    return wait.cause in (Cause.CHILDREN, Cause.SIGNAL) or (wait.until or float("inf")) < clock.now() + POLL


def _error_of(einfo: Any) -> BaseException:
    error: BaseException = getattr(einfo.exception, "exc", einfo.exception)
    return error
