"""The two steps that tie a node to the life of Celery's worker and of its consumer."""

from typing import Any

from celery import bootsteps

from celery_resilient.core import clock
from celery_resilient.worker import repairs
from celery_resilient.worker.reception import Reception
from celery_resilient.worker.redis_acks import RedisAcks
from celery_resilient.worker.redis_intake import RedisIntake


class Resignation(bootsteps.StartStopStep):
    """Stops last of the worker's steps, so that the lease outlives the jobs that are draining."""

    def include(self, worker: Any) -> bool:
        if joined := hasattr(worker, "resilient"):
            worker.steps.insert(0, self)
        return joined

    def stop(self, worker: Any) -> None:
        worker.resilient.stop(warm=True)

    def terminate(self, worker: Any) -> None:
        worker.resilient.stop(warm=False)


class Tracking(bootsteps.StartStopStep):
    """Starts with the consumer, and again each time that it reconnects."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    _has_started = False
    _stopped_at: float | None = None
    _acks: RedisAcks | None = None

    def include_if(self, consumer: Any) -> bool:
        return hasattr(consumer.controller, "resilient")

    def create(self, consumer: Any) -> None:
        self._node = consumer.controller.resilient
        self._node.attach(consumer)
        Reception(self._node, consumer).install()
        repairs.install(self._node, consumer)

    def start(self, consumer: Any) -> None:
        if self._has_started:
            self._node.dispatcher.reconnect()
            self._node.keeper.restore_prefetched(self._stopped_at or clock.now())
        else:
            self._node.start()
        self._has_started, self._stopped_at = True, None
        self._acks = None
        if (
            consumer.connection.transport.driver_type == "redis"
            and consumer.task_consumer.channel.ack_emulation
        ):
            self._acks = RedisAcks(consumer)
            RedisIntake(consumer, is_solo=self._node.courier.is_solo)

    def stop(self, consumer: Any) -> None:
        self._stopped_at = self._stopped_at or clock.now()

    def shutdown(self, consumer: Any) -> None:
        if self._acks:
            self._acks.flush()

    def register_with_event_loop(self, consumer: Any, hub: Any) -> None:
        self._node.courier.listen(hub)
