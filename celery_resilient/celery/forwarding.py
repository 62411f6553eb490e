"""A worker that no tracked task is routed to, and so can do without the ledger."""

import logging
from typing import Any

from celery import Celery, Task
from kombu import Queue

from celery_resilient.celery.strategies import Strategy
from celery_resilient.core.message import lasting_properties
from celery_resilient.registry import tracked_tasks

logger = logging.getLogger("celery_resilient")


def serves_tracked_tasks(app: Celery) -> bool:
    """Whether the routes may send a tracked task to a queue of this worker."""
    homes = (_home(task) for task in tracked_tasks(app).values())
    return any(home is None or home.name in app.amqp.queues.consume_from for home in homes)


def forward_tracked_tasks(app: Celery) -> None:
    """Have the worker send each tracked message on to its task's own queue, whose workers have the ledger."""
    for task in tracked_tasks(app).values():
        task.Strategy = _forwarding


def _home(task: Task) -> Queue | None:
    """The task's queue. None if that depends on its arguments or on an exchange's bindings."""
    options = {"queue": queue} if (queue := getattr(task, "queue", None)) else {}
    try:
        route = task.app.amqp.router.route(options, task.name, task_type=task)
    except Exception:
        return None
    return None if getattr(task, "exchange", None) else route.get("queue")


def _forwarding(task: Task, app: Celery, consumer: Any, **_options: Any) -> Strategy:
    home = _home(task)
    assert home

    def forward(raw: Any, _body: object, ack: Any, *_args: Any, **_kwargs: Any) -> None:
        # Kombu has inflated the body.
        headers = {name: value for name, value in raw.headers.items() if name != "compression"}
        with app.connection_for_write(transport_options={"confirm_publish": True}) as connection:
            connection.Producer().publish(
                raw.body,
                exchange="",
                routing_key=home.name,
                declare=[home],
                headers=headers,
                content_type=raw.content_type,
                content_encoding=raw.content_encoding,
                **lasting_properties(raw.properties),
            )
        ack(logger, consumer.connection_errors)
        logger.warning(
            "Task %s[%s] is tracked, and this worker has no database, so it goes on to the queue %s",
            task.name,
            headers.get("id"),
            home.name,
        )

    return forward
