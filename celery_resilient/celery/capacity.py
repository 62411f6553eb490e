"""What a Celery worker can run, and how much room it has. The fetcher asks from its own thread."""

import math
from typing import Any

from celery import Celery
from celery.concurrency import prefork
from celery.worker import state

from celery_resilient.celery.receiver import is_broadcast
from celery_resilient.core import encryption
from celery_resilient.core.fleet import WorkerInfo
from celery_resilient.core.lanes import EXACT_PRIORITY_ZERO, Lane
from celery_resilient.core.text import label
from celery_resilient.execution import describe
from celery_resilient.policy import DEFAULTS, Policy

_SOON = 0.05
_QUORUM_HIGH_PRIORITY = 5


class AppAbilities:
    """The part that the Celery app alone decides."""

    def __init__(self, app: Celery, driver_type: str) -> None:
        self.app_name, self._app, self._driver_type = describe.app_name(app), app, driver_type

    def has_task(self, name: str) -> bool:
        return name in self._app.tasks

    def task(self, name: str) -> Any:
        return self._app.tasks.get(name)

    def policy_of(self, task_name: str) -> Policy:
        return getattr(self._app.tasks.get(task_name), "code_policy", DEFAULTS)

    def rank(self, lane: Lane) -> tuple[int, int]:
        if lane.priority > EXACT_PRIORITY_ZERO // 2:  # Its zero ranks with Celery's default.
            usual, place = self.rank(lane._replace(priority=self._app.conf.task_default_priority or 0))
            return usual - (lane.priority - EXACT_PRIORITY_ZERO), place
        if self._driver_type == "redis":
            return self._rank_on_redis(lane)
        arguments = getattr(self._app.amqp.queues.get(lane.queue), "queue_arguments", None) or {}
        if self._driver_type != "amqp":
            return 0, 0
        if arguments.get("x-queue-type") == "quorum":
            return -(lane.priority >= _QUORUM_HIGH_PRIORITY), 0
        highest = arguments.get("x-max-priority") or getattr(
            self._app.amqp.queues.get(lane.queue), "max_priority", 0
        )
        return -min(lane.priority, highest or 0), 0

    def _rank_on_redis(self, lane: Lane) -> tuple[int, int]:
        """0 is the highest priority, each is rounded down to a step, and queues may have an order."""
        options, queues = self._app.conf.broker_transport_options, list(self._app.amqp.queues.consume_from)
        step = max(
            (step for step in options.get("priority_steps", (0, 3, 6, 9)) if step <= lane.priority), default=0
        )
        ordered = {"priority": queues, "sorted": sorted(queues)}.get(options.get("queue_order_strategy"), [])
        return step, ordered.index(lane.queue) if lane.queue in ordered else 0


class Capacity(AppAbilities):
    def __init__(self, consumer: Any) -> None:
        super().__init__(consumer.app, consumer.conninfo.transport.driver_type)
        self._consumer = consumer
        self._queues: tuple[str, ...] = ()
        self._tasks: tuple[str, ...] = ()
        self._is_prefork = isinstance(consumer.pool, prefork.TaskPool)
        self.owes_a_turn = False
        """Plain tasks keep every slot taken, and none of the ledger's jobs is in line behind them."""

    def info(self, worker_id: str) -> WorkerInfo:
        """What the worker serves now. Remote control commands may have changed it."""
        if task_consumer := self._consumer.task_consumer:
            consumed = [
                queue for queue in task_consumer.queues if not is_broadcast(queue, task_consumer.channel)
            ]
            self._queues = tuple(label(queue.name) for queue in consumed)
        if len(self._tasks) != len(self._app.tasks):
            self._tasks = tuple(sorted(self._app.tasks))
        return WorkerInfo(
            worker_id,
            self.app_name,
            self._consumer.hostname,
            self.slots,
            self._queues,
            self._tasks,
            encryption.key_ids(),
        )

    def queues(self) -> tuple[str, ...]:
        return self._queues

    @property
    def slots(self) -> int:
        pool, most = self._consumer.pool, getattr(self._consumer.controller, "max_concurrency", None)
        # Only a prefork pool that is running counts what `pool_grow` and `pool_shrink` have changed.
        return int(most or (self._is_prefork and getattr(pool._pool, "_processes", 0)) or pool.limit)

    def idle_slots(self) -> int:
        return max(self.slots - len(state.reserved_requests), 0)

    def free_slots(self) -> int:
        return self.idle_slots() or int(self.owes_a_turn)

    def allowance(self, task_name: str) -> float:
        consumer = self._consumer
        if consumer.disable_rate_limits or (bucket := consumer.task_buckets.get(task_name)) is None:
            return math.inf
        if bucket.contents or bucket.expected_time(1) > _SOON:
            return 0
        return max(1, int(bucket.fill_rate * _SOON))
