"""Wake-ups: the messages that tell a queue's workers to look at the ledger now.

They only save time, because workers also poll. So they go out from a background thread, and a broker that is
down or frozen raises nothing and holds no caller.
"""

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Self

from celery import Celery
from kombu import Producer
from kombu.exceptions import OperationalError

from celery_resilient import outages
from celery_resilient.core import clock, codec
from celery_resilient.core.identity import new_id
from celery_resilient.core.lanes import POLL
from celery_resilient.core.records import Labels
from celery_resilient.core.states import State

HEADER = "resilient_wakeup"
EVENT_HEADER = "resilient_event"

_HARMLESS_TASK = "celery.accumulate"
"""Every worker has it, so one without this package runs nothing and logs no error."""
_MOST_WAITING = 100_000
_AT_EXIT = 1.0
_AFTER_FAILURE = 1.0

Publish = Callable[[Producer], object]


class WakeUp(NamedTuple):
    """The header's value: where to look, and from which `due_at` on."""

    state: str
    lane: str
    due_at: float

    def __str__(self) -> str:
        return f"{self.state} {self.lane} {self.due_at:.6f}"

    @classmethod
    def parse(cls, header: object) -> Self | None:
        with suppress(ValueError):
            state, lane, due_at = str(header).split()
            return cls(state, lane, float(due_at))
        return None


def send(app: Celery, labels: Labels, state: State, due_at: float) -> None:
    """Wake a worker for a job that has been committed, if it is due before they would poll."""
    if due_at < clock.now() + POLL and not labels.via_broker:
        in_background(
            app, partial(_publish, app, labels.queue, {HEADER: str(WakeUp(state, labels.lane, due_at))})
        )


def announce_scheduled(app: Celery, queue: str, fields: dict[str, Any]) -> None:
    """Have a worker send the `task-received` event by which Flower shows a job that waits for its ETA."""
    in_background(app, partial(_publish, app, queue, {EVENT_HEADER: codec.dumps(fields)}))


def in_background(app: Celery, publish: Publish) -> None:
    """Publish something that may be lost."""
    _publisher.add(app, publish)


def flush(timeout: float) -> None:
    """Wait until all that was handed in has been published, or has failed."""
    give_up = time.monotonic() + timeout
    while _publisher.waiting and time.monotonic() < give_up:
        time.sleep(0.002)


@contextmanager
def as_operational_errors(producer: Producer) -> Iterator[None]:
    """Raise a client library's connection errors as Kombu's, as Celery does when it publishes."""
    connection = producer.connection
    try:
        yield
    except (*connection.recoverable_connection_errors, *connection.recoverable_channel_errors) as error:
        raise OperationalError(str(error)) from error


def _publish(app: Celery, queue: str, headers: dict[str, str], producer: Producer) -> None:
    producer.publish(
        "[[], {}, {}]",
        exchange="",
        routing_key=queue,
        declare=[app.amqp.queues[queue]],
        headers=headers | {"task": _HARMLESS_TASK, "id": new_id(), "ignore_result": True},
        content_type="application/json",
        content_encoding="utf-8",
        delivery_mode=1,
    )


class _Publisher:
    _woken: threading.Event | None

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def add(self, app: Celery, publish: Publish) -> None:
        if len(self.waiting) < _MOST_WAITING:
            self.waiting.append((app, publish))
        if self._woken is None:
            self._woken = woken = threading.Event()
            threading.Thread(target=self._run, args=(woken,), name="resilient-wakeups", daemon=True).start()
        self._woken.set()

    def _reset(self) -> None:
        self.waiting: deque[tuple[Celery, Publish]] = deque()
        self._woken = None

    def _run(self, woken: threading.Event) -> None:
        while woken.wait():
            woken.clear()
            while self.waiting:
                try:
                    self._publish_for(self.waiting[0][0])
                except Exception as error:
                    outages.broker.failed(error)
                    time.sleep(_AFTER_FAILURE)
                    self.waiting.clear()  # The workers have polled by now.

    def _publish_for(self, app: Celery) -> None:
        with app.producer_pool.acquire(block=True) as producer:
            try:
                producer.connection.ensure_connection(max_retries=0)
                while self.waiting and self.waiting[0][0] is app:
                    self.waiting[0][1](producer)
                    self.waiting.popleft()
            except Exception:
                producer.connection.collect()  # The pool's next user must not get a dead connection.
                raise
        outages.broker.over()


_publisher = _Publisher()
atexit.register(flush, _AT_EXIT)
