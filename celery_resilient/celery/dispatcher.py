"""Handing claimed jobs to Celery's strategy, and so to the pool, as slots become free."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.exceptions import InvalidTaskError, NotRegistered
from celery.worker import state

from celery_resilient.celery import events, interruptions, pipelining, strategies
from celery_resilient.celery.bridge import ConsumerBridge
from celery_resilient.celery.capacity import Capacity
from celery_resilient.celery.deliveries import ClaimedMessage, checked_call
from celery_resilient.celery.request import RequestHost, TrackedRequest, request_class
from celery_resilient.core.decision import Reason
from celery_resilient.core.records import Claim
from celery_resilient.execution import unrunnable
from celery_resilient.worker.services import Services

_LONGEST_TURN = 0.02
"""Seconds after which it returns to the event loop. On the solo pool each job runs inside `feed`."""
_TURN_OWED_FOR = 0.5
"""Seconds after a plain task's start in which a job may get in line. The fetcher needs some to claim one."""


class Dispatcher:
    """Takes claims from the fetcher while the pool has free slots, and makes a Celery request of each."""

    def __init__(
        self,
        consumer: Any,
        services: Services,
        capacity: Capacity,
        bridge: ConsumerBridge,
        kill_reports: str | None,
    ) -> None:
        self._consumer, self._services, self._capacity, self._bridge = consumer, services, capacity, bridge
        self.host = RequestHost(consumer.controller, services, kill_reports, self._on_free_slot, {})
        self._strategies: dict[str, Callable[..., Any]] = {}
        self._thread = threading.get_ident() if consumer.hub else None
        self._is_feeding = False
        self._accepted, self._owed_until = 0, 0.0
        self._pipeline: pipelining.Pipeline | None = None

    def reset(self) -> None:
        """Forget the strategies, which hold the event dispatcher of the consumer's last connection."""
        self._strategies.clear()
        if self._pipeline is None and pipelining.is_possible(self._consumer):
            self._pipeline = pipelining.Pipeline(self._consumer)

    def feed(self) -> None:
        """Fill the free slots. It runs on the consumer's thread."""
        self._is_feeding, leave_at = True, time.monotonic() + _LONGEST_TURN
        try:
            while not interruptions.is_stopping() and (claim := self._take()):
                self._capacity.owes_a_turn = False
                self._dispatch(claim)
                if time.monotonic() > leave_at:
                    self._bridge.call(self.feed)
                    break
        finally:
            self._is_feeding = False

    def take_turns_with_plain_tasks(self) -> None:
        """Let one job queue behind plain tasks, whose prefetch would otherwise starve the ledger."""
        now = time.monotonic()
        if self._accepted != state.all_total_count[0]:
            self._accepted, self._owed_until = state.all_total_count[0], now + _TURN_OWED_FOR
        requests = tuple(self.host.requests.values())
        has_plain_waiting = len(state.reserved_requests) > max(len(requests), self._capacity.slots - 1)
        is_in_line = any(not request.time_start for request in requests)
        self._capacity.owes_a_turn = has_plain_waiting and now < self._owed_until and not is_in_line

    def give_back_dropped(self) -> None:
        """Give back the jobs that Celery has dropped from its queues on losing the broker, or on stopping."""
        for request in tuple(self.host.requests.values()):
            request.give_back_if_dropped()
        # The event loop has stopped, so nothing else would give back a next job.
        if waiting := [each.start_by for each in self.host.requests.values() if each.is_next_job]:
            time.sleep(max(max(waiting) - time.monotonic(), 0))
            self.give_back_overdue()

    def give_back_overdue(self) -> None:
        """Give back the jobs that wait in a child's pipe behind a long one."""
        if self._pipeline:
            for request in filter(self._pipeline.is_overdue, tuple(self.host.requests.values())):
                request.give_back()

    def _take(self) -> Claim | None:
        """The next claim, if there is room for it.

        Celery drops a waiting request when it loses the broker or stops, and only a tracked one can be given
        back then. So a job whose task is no longer tracked needs an idle slot.
        """
        fetcher = self._services.fetcher
        if self._capacity.idle_slots():
            return fetcher.take()
        if self._capacity.owes_a_turn:
            return fetcher.take(self._is_tracked)
        return fetcher.take(self._may_be_next_job) if self._pipeline and self._pipeline.has_room() else None

    def _is_tracked(self, task_name: str) -> bool:
        return getattr(self._capacity.task(task_name), "is_tracked", False)

    def _may_be_next_job(self, task_name: str) -> bool:
        """A task with a `rate_limit` may not, because Celery sends it to the pool by a way of its own."""
        return self._is_tracked(task_name) and self._consumer.task_buckets.get(task_name) is None

    def _on_free_slot(self) -> None:
        if self._is_feeding and self._bridge.is_solo:
            return
        if threading.get_ident() == self._thread and not self._is_feeding:
            self.feed()
        else:
            self._bridge.call(self.feed)

    def _dispatch(self, claim: Claim) -> None:
        raw = None
        try:
            raw = ClaimedMessage(claim, self._consumer.task_consumer.accept)
            self._start(raw)
        except Exception as error:
            request: TrackedRequest | None = self.host.requests.get(claim.job.token)
            if request and request.time_start:
                raise  # On the solo pool the job has run, and this is the broker's or a hook's error.
            if request:
                request.abandon()
            self._dead_letter(claim, raw, error)

    def _start(self, raw: ClaimedMessage) -> None:
        consumer, name = self._consumer, raw.headers.get("task")
        if not isinstance(name, str):
            raise InvalidTaskError("the message names no task")
        if (task := consumer.app.tasks.get(name)) is None:
            raise NotRegistered(name)
        checked_call(consumer.app, raw, raw.headers)
        if not self._is_tracked(name):
            # It was stored by a worker that lacked it, or was tracked until the last deploy.
            self._services.writer.ended(raw.job.token, unrunnable.left_to_celery(raw.job))
            strategies.call(consumer.strategies[name], consumer, raw)
            return
        if raw.job.replays and not raw.headers["retries"]:
            # Flower shows nothing after a FAILURE until it has seen a retry.
            events.send(consumer, task, "task-retried", uuid=raw.headers["id"], exception="replayed")
        if name not in self._strategies:
            send = self._pipeline.send if self._pipeline else consumer.on_task_request
            self._strategies[name] = strategies.with_request(
                consumer, task, request_class(task.Request), send
            )
        raw.host = self.host
        strategies.call(self._strategies[name], consumer, raw)

    def _dead_letter(self, claim: Claim, raw: ClaimedMessage | None, error: Exception) -> None:
        """Make a letter of a job that cannot run, and then let Celery report it as it always has."""
        is_unknown, writer = isinstance(error, NotRegistered), self._services.writer
        reason = Reason.UNREGISTERED if is_unknown else Reason.UNDECODABLE
        writer.call_for(claim.job, unrunnable.dead_letter, claim.job, reason, error)
        if raw:
            report = self._consumer.on_unknown_task if is_unknown else self._consumer.on_invalid_task
            writer.call(self._bridge.call, partial(report, None, raw, error))
