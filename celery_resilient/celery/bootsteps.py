"""The two steps that tie the services to the life of Celery's worker and of its consumer."""

import atexit
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from celery import bootsteps
from celery.concurrency import prefork

from celery_resilient.celery import prefork_writes, redis_restore, revoking, workarounds
from celery_resilient.celery.acks import Acks
from celery_resilient.celery.bridge import ConsumerBridge
from celery_resilient.celery.capacity import Capacity
from celery_resilient.celery.dispatcher import Dispatcher
from celery_resilient.celery.receiver import Receiver
from celery_resilient.celery.redis_intake import RedisIntake
from celery_resilient.execution import reaper
from celery_resilient.worker.services import PATIENCE, Services


class LedgerConsumer(bootsteps.StartStopStep):
    """Starts with the consumer, and again each time that it reconnects. Jobs are claimed only in between."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    _acks: Acks | None = None
    _intake: RedisIntake | None = None

    def include_if(self, consumer: Any) -> bool:
        return hasattr(consumer.controller, "resilient")

    def create(self, consumer: Any) -> None:
        app, capacity = consumer.app, Capacity(consumer)
        consumer.controller.resilient, self._consumer = self, consumer
        announce = partial(revoking.announce, app, consumer.hostname)
        self.services = Services(app, capacity, partial(redis_restore.restore, app), announce)
        is_prefork = isinstance(consumer.pool, prefork.TaskPool)
        folder = Path(tempfile.gettempdir(), f"celery-resilient-{self.services.id}")
        self._kill_reports = str(folder) if is_prefork else None
        if is_prefork:
            reaper.start(str(folder))
        self._bridge = ConsumerBridge(consumer)
        self._dispatcher = Dispatcher(consumer, self.services, capacity, self._bridge, self._kill_reports)
        self.services.fetcher.on_round = self._schedule_round
        self._round_is_scheduled = False
        if is_prefork and consumer.hub:
            prefork_writes.skip_needless_registering(consumer.hub)
        workarounds.install(consumer, is_prefork=is_prefork, after_close=self._dispatcher.give_back_dropped)
        consumer.create_task_handler = partial(self._create_task_handler, consumer.create_task_handler)

    def start(self, consumer: Any) -> None:
        services = self.services
        self._acks = Acks(consumer, services.fetcher.acks, services.lease)
        self._receiver = Receiver(consumer, services, self._bridge, self._acks)
        self._dispatcher.reset()
        is_redis = consumer.connection.transport.driver_type == "redis"
        if is_redis and consumer.task_consumer.channel.ack_emulation:
            self._intake = RedisIntake(
                consumer, self._acks, self._receiver.wake, is_solo=self._bridge.is_solo
            )
        if consumer.hub is None and (is_redis or self._bridge.is_solo):
            self._bridge.shorten_waits(consumer.connection)
        if services.is_running:
            services.rescuer.must_restore = True
            services.rescuer.wake()
        else:
            services.start()

    def stop(self, consumer: Any) -> None:
        self.services.fetcher.is_paused = True
        self.services.fetcher.wake()
        if self._acks:
            self._acks.close()
        if self._intake:
            self._intake.close()

    shutdown = stop

    def register_with_event_loop(self, consumer: Any, hub: Any) -> None:
        self._bridge.listen(hub)

    def end(self, *, warm: bool) -> None:
        """Stop the services, once the pool has stopped."""
        if not self.services.is_running:
            return
        broker = self._consumer.connection
        stop = partial(
            self._stop_services, self.services.lease if warm else PATIENCE, not (broker and broker.connected)
        )
        if warm or self._kill_reports:
            stop()
        else:
            atexit.register(stop)  # Bodies in threads run on until the interpreter exits.

    def _stop_services(self, timeout: float, leaves_messages: bool) -> None:
        self.services.stop(timeout, leaves_messages=leaves_messages)
        if self._kill_reports:
            shutil.rmtree(self._kill_reports, ignore_errors=True)

    def _create_task_handler(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Put the receiver in place of Celery's handler, and start claiming.

        Celery calls this as its loop begins, which is also when the pool can take jobs.
        """
        self.services.fetcher.is_paused = False
        self.services.fetcher.poll_soon()
        return self._receiver.intercept(original(*args, **kwargs))

    def _schedule_round(self) -> None:
        if not self._round_is_scheduled:
            self._round_is_scheduled = True
            self._bridge.call(self._after_fetcher_round)

    def _after_fetcher_round(self) -> None:
        self._round_is_scheduled = False
        if self._acks:
            self._acks.release()
        self._dispatcher.give_back_overdue()
        self._dispatcher.take_turns_with_plain_tasks()
        self._dispatcher.feed()


class LedgerLease(bootsteps.StartStopStep):
    """Stops last of the worker's steps, so that the lease outlives the jobs that are draining."""

    def include(self, worker: Any) -> bool:
        if joined := hasattr(worker, "resilient"):
            worker.steps.insert(0, self)
        return joined

    def stop(self, worker: Any) -> None:
        worker.resilient.end(warm=True)

    def terminate(self, worker: Any) -> None:
        worker.resilient.end(warm=False)
