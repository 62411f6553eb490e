"""A worker for the test kit.

It stores, claims and runs jobs as a real one does, one at a time, in the caller.
"""

import math
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from celery import Celery, Task
from celery.app import trace
from celery.exceptions import NotRegistered
from celery.worker.request import Request
from celery.worker.strategy import proto1_to_proto2

from celery_resilient.celery.capacity import AppAbilities
from celery_resilient.celery.deliveries import ClaimedMessage, Received, checked_call
from celery_resilient.celery.pool_entry import ExecuteOptions, run_job
from celery_resilient.core import clock
from celery_resilient.core.decision import Reason
from celery_resilient.core.identity import HEADER
from celery_resilient.core.message import moment_of
from celery_resilient.core.records import Claim, Interruption
from celery_resilient.execution import calls, unrunnable
from celery_resilient.ledger import ledger
from celery_resilient.worker import writer
from celery_resilient.worker.claimer import Claimer, FleetView

HOSTNAME = "test-kit"


class Killed(BaseException):
    """Ends an attempt as the death of its process would."""

    def __init__(self, interruption: Interruption) -> None:
        self.interruption = interruption


class _EveryQueue(tuple[str, ...]):
    def __contains__(self, name: object) -> bool:
        return True


class SimulatedWorker(AppAbilities):
    def __init__(self, app: Celery, revoked: Container[str], fleet: FleetView) -> None:
        scheme = (app.conf.broker_url or "amqp").partition(":")[0]
        super().__init__(app, next((kind for kind in ("redis", "amqp") if kind in scheme), scheme))
        self._revoked = revoked
        self.claimer = Claimer(HOSTNAME, self, fleet, is_alone=True)

    def queues(self) -> tuple[str, ...]:
        return _EveryQueue()

    def allowance(self, task_name: str) -> float:
        return math.inf

    def eta_in_memory(self, raw: Any) -> float | None:
        """The ETA of a plain task's message, for which a worker keeps it in memory."""
        return moment_of(self._app, raw.headers.get("eta")) if Received(self._app, raw, "").is_plain else None

    def receive(self, raw: Any, queue: str) -> None:
        received = Received(self._app, raw, queue)
        is_revoked = received.message.headers.get("id") in self._revoked
        if received.task and (received.is_plain or is_revoked):
            raw.headers.pop(HEADER, None)
            self._run_plain(received.task, raw)
        else:
            writer.store({received: received.as_job(received.message)})

    def run(self, claim: Claim) -> None:
        raw, job = ClaimedMessage(claim, None), claim.job
        if (task := self._app.tasks.get(job.labels.task_name)) is None:
            unrunnable.dead_letter(job, Reason.UNREGISTERED, NotRegistered(job.labels.task_name))
            return
        request = _request(task, raw)
        request.request_dict.update(calls.for_show(task, checked_call(self._app, raw, raw.headers)).reprs)
        is_expired = job.progress.has_expired_unstarted(clock.now())
        if not (job.replays or job.outcome) and (is_expired or request.id in self._revoked):
            ledger().revocations.revoke_claimed(job)
            _announce_revoked(request, expired=is_expired)
            return
        try:
            with _as_in_a_worker(task):
                report = run_job(
                    task, job, raw.stored, request.request_dict, _payload(request), ExecuteOptions()
                )
        except Killed as killed:
            ledger().jobs.rescue(job.id, job.token, killed.interruption)
        else:
            ledger().jobs.finish([report.finished] if report.finished else [])

    def _run_plain(self, task: Task, raw: Any) -> None:
        request = _request(task, raw)
        if request.id in self._revoked or (request.expires and request.expires <= self._app.now()):
            _announce_revoked(request, expired=request.id not in self._revoked)
            return
        with _as_in_a_worker(task):
            trace.trace_task_ret(
                task.name, request.id, request.request_dict, *_payload(request), app=self._app
            )


def _request(task: Task, raw: Any) -> Request:
    known = {"app": task.app, "task": task, "hostname": HOSTNAME}
    if not isinstance(raw.payload, Mapping):
        return Request(raw, **known)
    body, headers, decoded, utc = proto1_to_proto2(raw, raw.payload)
    return Request(raw, body=body, headers=headers, decoded=decoded, utc=utc, **known)


def _announce_revoked(request: Request, *, expired: bool) -> None:
    request._announce_revoked("expired" if expired else "revoked", False, None, expired)


def _payload(request: Request) -> tuple[Any, Any, Any]:
    return request.body, request.content_type, request.content_encoding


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
