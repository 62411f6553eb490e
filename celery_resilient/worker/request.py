"""A tracked job in the worker's parent process: when to ack it, and what to do when its child dies.

A project's own `Request` class sits between the two classes here. `Front` settles with the ledger
whatever that class does, and `Back` keeps its `super()` calls from announcing a failure too early.
"""

from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from weakref import ref

from celery.exceptions import Reject, Retry, TaskRevokedError, Terminated, TimeLimitExceeded
from celery.utils.imports import symbol_by_name
from celery.worker import state
from celery.worker.request import Request

from celery_resilient import clock, describe
from celery_resilient.decision import Cause
from celery_resilient.identity import HEADER
from celery_resilient.ledger import ledger
from celery_resilient.ledger.records import Entry, Interruption, Parcel, State
from celery_resilient.masking import mask_text
from celery_resilient.worker import backstop
from celery_resilient.worker.delivery import Delivery
from celery_resilient.worker.execution import Errand, Report, execute

if TYPE_CHECKING:
    from celery_resilient.worker.node import Node

ARRIVAL = "resilient_arrival"
"""The attribute of Kombu's message that holds its `Node` and its `Delivery`."""


@cache
def request_class(project: type[Request] | str) -> type[Request]:
    own = symbol_by_name(project)
    if issubclass(own, Front):
        return own
    bases = (Front, Back) if own is Request else (Front, own, Back)
    return type("Request", bases, {"has_project_hooks": own is not Request})


class Back(Request):
    settled = False
    """The ledger decides what happens next, so Celery must neither fail nor requeue the job."""

    def on_failure(self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False) -> None:
        if not self.settled:
            super().on_failure(exc_info, send_failed_event, return_ok)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if soft or not self.settled:
            super().on_timeout(soft, timeout)


class Front(Request):
    has_project_hooks = False
    settled = False
    recorded = False
    """The ledger has the message, so the broker may forget it."""

    def __init_subclass__(cls) -> None:
        # Celery's last subclass shadows these two for speed.
        if cls.__module__ == Request.__module__:
            del cls.execute_using_pool, cls.on_success

    def __init__(self, message: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(message, *args, **kwargs)
        self._request_dict.pop(HEADER, None)
        self._condemned = False
        self._shown: Entry | None = None
        self.node: Node
        self.delivery: Delivery
        self.node, self.delivery = getattr(message, ARRIVAL)
        self.received_at = clock.now()
        call = describe.Call(self.args, self.kwargs, self._argsrepr or None, self._kwargsrepr or None)
        self._argsrepr, self._kwargsrepr = describe.masked(self.task, call)
        self._request_dict.update(argsrepr=self._argsrepr, kwargsrepr=self._kwargsrepr)
        self._eta = None  # One in the future was parked, and has not come this far.
        if not self.delivery.is_first:
            self._expires = None
        self.node.held[self.delivery.ticket.token] = self

    def execute_using_pool(self, pool: Any, **_kwargs: Any) -> Any:
        if self.revoked():
            raise TaskRevokedError(self.id)
        hard, soft = self._celery_limits()
        payload = (self.body, self.content_type, self.content_encoding)
        errand = Errand(
            self.delivery,
            self.node.revision,
            revoked=self._condemned,
            may_stay=bool(self.content_type) and not (hard or soft or self.task.rate_limit),
            backstop_folder=self.node.backstop_folder,
            wants_einfo=self.has_project_hooks,
            on_claim=self._ack_at_once if self.node.is_solo else None,
        )
        result = pool.apply_async(
            execute,
            args=(self.task, self.request_dict, payload, errand),
            accept_callback=self.on_accepted,
            timeout_callback=self.on_timeout,
            callback=self.on_success,
            error_callback=self.on_failure,
            soft_timeout=soft,
            timeout=hard,
            correlation_id=self.id,
        )
        self._apply_result = result and ref(result)
        return result

    def on_success(self, report: Any, **_kwargs: Any) -> None:
        if not isinstance(report, Report):
            # The threads and gevent pools report a `sys.exit` or a killed greenlet this way.
            self._interrupted(getattr(report, "exception", None) or Terminated())
            return
        self.recorded = True
        self._replay_waits(report)
        if report.revoked:
            self._announce(report.revoked, False, None, report.revoked == "expired")
        elif report.einfo or report.failure:
            self._pass_to_celery(report)
        elif report.result is not None and self._sends_events():
            self.send_event("task-succeeded", result=mask_text(report.result), runtime=report.runtime)
        state.task_ready(self, successful=report.result is not None)
        self.acknowledge()
        self.node.scribe.report(self, report)

    def on_failure(self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False) -> None:
        self._interrupted(exc_info.exception)
        super().on_failure(exc_info, send_failed_event=send_failed_event, return_ok=return_ok)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self._interrupted(TimeLimitExceeded(timeout))
        super().on_timeout(soft, timeout)

    def revoked(self) -> bool:
        return (
            False if self.delivery.ticket.stamp.replayed else bool(super().revoked()) and not self._condemned
        )

    def acknowledge(self) -> None:
        if self.recorded and not self.acknowledged:
            super().acknowledge()
            self.node.courier.flush()

    def send_event(self, type: str, **fields: Any) -> None:  # noqa: A002
        if self._shown and "exception" in fields:
            fields |= _event_fields(self._shown)
        super().send_event(type, **fields)

    def parcel(self, due_at: float, cause: Cause) -> Parcel:
        shown = describe.Call(self.args, self.kwargs, self.argsrepr, self.kwargsrepr)
        return Parcel(
            self.delivery.job(self.app, self.task, shown),
            self.delivery.message,
            due_at,
            cause,
            self.delivery.ticket.may_repeat,
        )

    def _celery_limits(self) -> tuple[float | None, float | None]:
        task = self.task
        if task.follows_policy and ledger().controls.effective(task.code_policy).timeout:
            return self.node.no_limits
        hard, soft = self.time_limits
        return hard or task.time_limit, soft or task.soft_time_limit

    def _ack_at_once(self) -> None:
        self.recorded = True
        self.acknowledge()

    def _sends_events(self) -> bool:
        return bool(self.eventer and self.eventer.enabled)

    def _replay_waits(self, report: Report) -> None:
        """Send the events that Flower would have seen, had each attempt come by its own message."""
        if not (report.waits and self._sends_events()):
            return
        for index, entry in enumerate(report.waits, 1):
            self.send_event("task-retried", **_event_fields(entry))
            if index < len(report.waits) or report.finished:
                spent = entry.cause in (Cause.ERROR, Cause.TIMEOUT, Cause.RETRY) and not entry.step
                self._request_dict["retries"] = self._request_dict.get("retries", 0) + spent
                self.send_event("task-received", **received_fields(self.request_dict))
                self.send_event("task-started")

    def _pass_to_celery(self, report: Report) -> None:
        """Celery's own handling: the project's hooks, `acks_on_failure`, rejection and the event."""
        einfo = report.einfo or SimpleNamespace(exception=Exception(), traceback="")
        error = getattr(einfo.exception, "exc", einfo.exception)
        self._shown = report.failure
        ended = report.finished and report.finished.state is not State.SUCCEEDED
        self.settled = not ended or isinstance(error, Retry)
        if isinstance(error, Reject) and not self.task.acks_late:
            self.acknowledge()
        super().on_failure(einfo, return_ok=True)
        if isinstance(error, Retry) and report.waits and self.has_project_hooks:
            self._quietly(super().on_retry, einfo)

    def _quietly(self, hook: Any, einfo: Any) -> None:
        eventer, self.eventer = self.eventer, None
        try:
            hook(einfo)
        finally:
            self.eventer = eventer

    def _interrupted(self, error: BaseException) -> None:
        if self.settled:
            return
        self.settled = True
        state.task_ready(self)
        if not self._already_revoked:
            self.node.scribe.release(self, self._interruption(getattr(error, "exc", error)))

    def _interruption(self, error: BaseException) -> Interruption:
        folder = self.node.backstop_folder
        if last_words := folder and self.worker_pid and backstop.last_words(folder, self.worker_pid):
            return last_words
        stopping = state.should_stop is not None or state.should_terminate is not None
        if self._already_cancelled or isinstance(error, Terminated) or (stopping and "SIGTERM" in str(error)):
            return Interruption(Cause.SHUTDOWN, "its worker stopped it")
        if isinstance(error, TimeLimitExceeded):
            return Interruption(Cause.TIMEOUT, f"timed out at Celery's hard limit of {error.args[0]} s")
        return Interruption(Cause.CRASH, f"its process died: {describe.shown(repr(error), 300)}")

    def _announce_revoked(self, reason: str, terminated: bool, signum: Any, expired: bool) -> None:
        if terminated or (self.delivery.is_first and not self.recorded):
            self._announce(reason, terminated, signum, expired)
        else:
            self._condemned = (
                True  # It may be a duplicate, of which nothing must be said. The claim will show.
            )

    def _announce(self, reason: str, terminated: bool, signum: Any, expired: bool) -> None:
        claimed, self.recorded = self.recorded or terminated, True
        if claimed:
            self.node.scribe.call(self, ledger().revocations.cancelled, self.delivery.ticket.token)
        super()._announce_revoked(reason, terminated, signum, expired)

    def _announce_cancelled(self, *_args: Any, **_kwargs: Any) -> None:
        state.task_ready(self)
        self._already_cancelled = True
        self.send_event("task-cancelled")


def received_fields(headers: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `task-received` event."""
    fields = {name: headers.get(name) for name in ("root_id", "parent_id", "eta", "expires")}
    name = headers.get("shadow") or headers["task"]
    return fields | {
        "name": name,
        "args": headers["argsrepr"],
        "kwargs": headers["kwargsrepr"],
        "retries": headers.get("retries", 0),
    }


def _event_fields(entry: Entry) -> dict[str, str]:
    failure = entry.failure
    error = failure.error_type and f"{failure.error_type}({failure.error_message!r})"
    return {"exception": ": ".join(filter(None, (entry.why, error))), "traceback": failure.traceback}
