"""A worker for tests: it handles one message at a time in the calling thread, through the real execution."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from celery import Celery, Task
from celery.app import trace
from celery.exceptions import NotRegistered
from celery.worker.request import Request
from celery.worker.strategy import proto1_to_proto2

from celery_resilient import publishing
from celery_resilient.core import clock
from celery_resilient.core.decision import Cause, Reason
from celery_resilient.core.identity import HEADER, new_id
from celery_resilient.core.records import Interruption, Parcel
from celery_resilient.execution import describe
from celery_resilient.ledger import ledger
from celery_resilient.worker import delivery as deliveries
from celery_resilient.worker import strangers
from celery_resilient.worker.delivery import Delivery
from celery_resilient.worker.execution import Errand, execute

HOSTNAME = "test-kit"


class Killed(BaseException):
    """Ends a run as the death of its process would."""

    def __init__(self, interruption: Interruption) -> None:
        self.interruption = interruption


def eta_of(app: Celery, raw: Any) -> float | None:
    """The ETA of a message that is not tracked, which a worker keeps in memory until then."""
    task = app.tasks.get(raw.headers.get("task"))
    return None if task is None or _is_tracked(task) else publishing.moment_of(app, raw.headers.get("eta"))


def handle(app: Celery, raw: Any, queue: str, *, revoked: bool) -> None:
    delivery = deliveries.read(raw, raw.payload, queue, new_id(), HOSTNAME)
    name = delivery.message.headers.get("task")
    if (task := app.tasks.get(name)) is None:
        failure = describe.failure(NotRegistered(name))
        strangers.bury(delivery, delivery.job(app), Reason.UNREGISTERED, failure)
        return
    request = _request(task, raw)
    request.request_dict.pop(HEADER, None)
    with _as_in_a_worker(task):
        if _is_tracked(task):
            _handle_tracked(task, request, delivery, revoked and not delivery.ticket.stamp.replayed)
        elif revoked or (request.expires and request.expires <= app.now()):
            _announce_revoked(request)
        else:
            trace.trace_task_ret(task.name, request.id, request.request_dict, *_payload(request), app=app)


def _handle_tracked(task: Task, request: Request, delivery: Delivery, revoked: bool) -> None:
    fields, ticket = request.request_dict, delivery.ticket
    call = describe.Call(request.args, request.kwargs, request.argsrepr or None, request.kwargsrepr or None)
    shown = describe.for_show(task, call)
    fields.update(argsrepr=shown.argsrepr, kwargsrepr=shown.kwargsrepr)
    if request.eta and not ticket.stamp.generation and request.eta.timestamp() > clock.now() and not revoked:
        job, due_at = delivery.job(task.app, task, shown), request.eta.timestamp()
        until = min(due_at, job.progress.expires_at or due_at)
        ledger().intake.park([Parcel(job, delivery.message, until, Cause.ETA)])
        return
    try:
        report = execute(task, fields, _payload(request), Errand(delivery, revoked=revoked))
    except Killed as killed:
        ledger().jobs.release(ticket.token, killed.interruption)
        return
    if report.finished:
        ledger().jobs.finish([report.finished])
    elif report.revoked:
        ledger().revocations.cancelled(ticket.token)
        _announce_revoked(request, expired=report.revoked == "expired")


def _request(task: Task, raw: Any) -> Request:
    known = {"app": task.app, "task": task, "hostname": HOSTNAME}
    if not isinstance(raw.payload, Mapping):
        return Request(raw, **known)
    body, headers, decoded, utc = proto1_to_proto2(raw, raw.payload)
    return Request(raw, body=body, headers=headers, decoded=decoded, utc=utc, **known)


def _announce_revoked(request: Request, *, expired: bool = False) -> None:
    request._announce_revoked("expired" if expired else "revoked", False, None, expired)


def _payload(request: Request) -> tuple[Any, Any, Any]:
    return request.body, request.content_type, request.content_encoding


def _is_tracked(task: Task) -> bool:
    return bool(getattr(task, "is_tracked", False))


@contextmanager
def _as_in_a_worker(task: Task) -> Iterator[None]:
    # A tracer holds the hooks that the task had when it was built, and tests patch those.
    task.__trace__ = None
    was_protected = getattr(Task, "_stackprotected", False)
    trace._install_stack_protection()
    try:
        yield
    finally:
        task.__trace__ = None
        if not was_protected:
            trace.reset_worker_optimizations(task.app)
