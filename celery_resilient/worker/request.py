"""A tracked job in the worker's parent process: handing it to the pool, and what came of that.

A project's own `Request` class sits between the two classes here. `Front` settles with the ledger
whatever that class does, and `Back` keeps its `super()` calls from announcing a failure too early or twice.
"""

import logging
import threading
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from weakref import ref

from billiard.einfo import ExceptionInfo
from celery.exceptions import Reject, Retry, TaskRevokedError, Terminated, TimeLimitExceeded
from celery.utils.imports import symbol_by_name
from celery.worker import state
from celery.worker.request import Request

from celery_resilient.core import clock
from celery_resilient.core.decision import Cause
from celery_resilient.core.identity import HEADER
from celery_resilient.core.records import AttemptRecord, Parcel, State
from celery_resilient.execution import describe
from celery_resilient.ledger import ledger
from celery_resilient.worker import events, interruptions
from celery_resilient.worker.delivery import Delivery
from celery_resilient.worker.execution import Errand, Report, execute

if TYPE_CHECKING:
    from celery_resilient.worker.node import Node

logger = logging.getLogger("celery_resilient")

ARRIVAL = "resilient_arrival"
"""The attribute of Kombu's message that holds its `Node` and its `Delivery`."""

_SOME_ERROR = SimpleNamespace(exception=Exception(), traceback="")


@cache
def request_class(project: type[Request] | str) -> type[Request]:
    own = symbol_by_name(project)
    if issubclass(own, Front):
        return own  # type: ignore[no-any-return]
    bases = (Front, Back) if own is Request else (Front, own, Back)
    return type("Request", bases, {"has_project_hooks": own is not Request})


class Back(Request):
    settled = False
    """The ledger decides what happens next, so Celery must neither fail nor requeue the job."""

    def on_failure(self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False) -> None:
        if not self.settled:
            # The tracer has told of the failure. Celery would tell again, or retry, for a lost process.
            is_rejection = isinstance(_error_of(exc_info), Reject)
            super().on_failure(exc_info if is_rejection else _SOME_ERROR, send_failed_event, return_ok)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if soft or not self.settled:
            super().on_timeout(soft, timeout)

    def on_retry(self, exc_info: Any) -> None:
        """The ack and the event have been seen to."""


class Front(Request):
    has_project_hooks = False
    settled = False
    recorded = False
    """The ledger has the message, so the broker may forget it."""
    _condemned = False
    """It is revoked, but may be a duplicate, of which nothing must be said. Its claim will show."""
    _final_failure: AttemptRecord | None = None

    def __init_subclass__(cls) -> None:
        # Celery's last subclass shadows these two for speed.
        if cls.__module__ == Request.__module__:
            del cls.execute_using_pool, cls.on_success

    def __init__(self, message: Any, *args: Any, **kwargs: Any) -> None:
        self.node: Node
        self.delivery: Delivery
        self.node, self.delivery = getattr(message, ARRIVAL)
        self.received_at = clock.now()
        self._connection = self.node.courier.connection
        self._unanswered = threading.Lock()
        super().__init__(message, *args, **kwargs)
        self._request_dict.pop(HEADER, None)
        self._mask_arguments()
        self._eta = None  # One in the future was parked, and has not come this far.
        if not self.delivery.is_first:
            self._expires = None
        self.node.held[self.delivery.ticket.token] = self

    def execute_using_pool(self, pool: Any, **_kwargs: Any) -> Any:
        if self.revoked():
            raise TaskRevokedError(self.id)
        limits = interruptions.celery_limits(self)
        errand = Errand(
            self.delivery,
            self.node.revision,
            revoked=self._condemned,
            may_stay=bool(self.content_type) and not (limits.apply or self.task.rate_limit),
            backstop_folder=self.node.backstop_folder,
            wants_einfo=self.has_project_hooks,
            on_claim=self._ack_before_body if self.node.courier.is_solo else None,
        )
        result = pool.apply_async(
            _execute,
            args=(
                self.task,
                self.request_dict,
                (self.body, self.content_type, self.content_encoding),
                errand,
            ),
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

    def on_success(self, report: Any, **_kwargs: Any) -> None:
        if not isinstance(report, Report):
            # An error around the run, or how the threads and gevent pools report a `sys.exit` or a kill.
            self._interrupted(_error_of(report) if isinstance(report, ExceptionInfo) else Terminated())
            return
        self.recorded = True
        # First, so that an error in a project's hook or in sending an event cannot lose the outcome.
        self.node.scribe.report(self, report)
        if self.task.rate_limit and report == Report():
            self.node.courier.refund_rate_limit(self.task.name)
        try:
            self._tell_celery(report)
        finally:
            state.task_ready(self, successful=report.result is not None)
            self.acknowledge()

    def on_failure(self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False) -> None:
        self._interrupted(_error_of(exc_info))
        super().on_failure(exc_info, send_failed_event=send_failed_event, return_ok=return_ok)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self._interrupted(TimeLimitExceeded(timeout))
        super().on_timeout(soft, timeout)

    def cancel(self, pool: Any, *args: Any, **kwargs: Any) -> None:
        # Celery raises on a pool that cannot stop a body, and on the solo pool it raises inside that body.
        if interruptions.can_stop_bodies(pool) and not self._already_cancelled:
            super().cancel(pool, *args, **kwargs)

    def revoked(self) -> bool:
        return not self.delivery.ticket.stamp.replayed and super().revoked() and not self._condemned

    def acknowledge(self) -> None:
        if self.recorded and self._may_answer():
            super().acknowledge()
            self.node.courier.flush()

    def reject(self, requeue: bool = False) -> None:
        if self._may_answer():
            super().reject(requeue)

    def free_message(self) -> None:
        """Ack it, now that the ledger has it."""
        self.recorded = True
        self.acknowledge()

    def send_event(self, type: str, **fields: Any) -> None:  # noqa: A002
        if self._final_failure and "exception" in fields:
            fields |= events.failure_fields(self._final_failure)
        super().send_event(type, **fields)

    def parcel(self, due_at: float, cause: Cause) -> Parcel:
        shown = describe.Call(self.args, self.kwargs, self.argsrepr, self.kwargsrepr)
        job = self.delivery.job(self.app, self.task, shown)
        return Parcel(job, self.delivery.message, due_at, cause, self.delivery.ticket.may_repeat)

    def _mask_arguments(self) -> None:
        call = describe.Call(self.args, self.kwargs, self.argsrepr or None, self.kwargsrepr or None)
        self._argsrepr, self._kwargsrepr = describe.masked(self.task, call)
        self._request_dict.update(argsrepr=self._argsrepr, kwargsrepr=self._kwargsrepr)

    def _may_answer(self) -> bool:
        """Once only, whichever thread asks, and never on a connection that has been lost."""
        return self._connection == self.node.courier.connection and self._unanswered.acquire(blocking=False)

    def _ack_before_body(self) -> None:
        self.node.courier.at_once(self.free_message)

    def _tell_celery(self, report: Report) -> None:
        events.send_for(self, report)
        if report.revoked:
            self._announce(report.revoked, False, None, report.revoked == "expired")
        elif report.einfo or report.failure:
            self._pass_on_failure(report)

    def _pass_on_failure(self, report: Report) -> None:
        """Celery's own handling: the project's hooks, `acks_on_failure`, rejection and the event."""
        einfo = report.einfo or _SOME_ERROR
        error = _error_of(einfo)
        failed = report.finished and report.finished.state is not State.SUCCEEDED
        self._final_failure, self.settled = report.failure, not failed or isinstance(error, Retry)
        if not self.task.acks_late:
            self.acknowledge()
        super().on_failure(einfo, return_ok=True)
        if isinstance(error, Retry) and report.waits:
            self.on_retry(einfo)

    def _interrupted(self, error: BaseException) -> None:
        if self.settled:
            return
        self.settled = True
        state.task_ready(self)
        if not self._already_revoked:
            self.node.scribe.call(self, interruptions.hand_back, self, interruptions.read(self, error))

    def _announce_revoked(self, reason: str, terminated: bool, signum: Any, expired: bool) -> None:
        if terminated or (self.delivery.is_first and not self.recorded):
            self._announce(reason, terminated, signum, expired)
        else:
            self._condemned = True

    def _announce(self, reason: str, terminated: bool, signum: Any, expired: bool) -> None:
        claimed, self.recorded = self.recorded or terminated, True
        try:
            super()._announce_revoked(reason, terminated, signum, expired)
        finally:
            if claimed:
                self.node.scribe.call(self, ledger().revocations.cancelled, self.delivery.ticket.token)

    def _announce_cancelled(self, *_args: Any, **_kwargs: Any) -> None:
        state.task_ready(self)
        self._already_cancelled = True
        self.send_event("task-cancelled")


def _execute(*errand: Any) -> Report | ExceptionInfo:
    """An error that escaped would end a solo worker, and pass unseen on the threads and gevent pools."""
    try:
        return execute(*errand)
    except Exception:
        logger.exception("A job could not be run")
        return ExceptionInfo()


def _error_of(einfo: Any) -> BaseException:
    error: BaseException = getattr(einfo.exception, "exc", einfo.exception)
    return error
