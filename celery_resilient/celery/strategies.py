"""Celery's strategies: the handlers that turn one task's messages into requests for the pool."""

from collections.abc import Callable, Mapping
from typing import Any

from celery import Task

Strategy = Callable[..., Any]


def with_request(consumer: Any, task: Task, request_class: type, send: Callable[[Any], None]) -> Strategy:
    """The task's strategy, built with another `Request` class, and with `send` as its way to the pool."""
    own = task.Request, consumer.on_task_request
    task.Request, consumer.on_task_request = request_class, send
    try:
        strategy: Strategy = task.start_strategy(task.app, consumer)
    finally:
        task.Request, consumer.on_task_request = own
    return strategy


def call(strategy: Strategy, consumer: Any, raw: Any, ack: Any = None, reject: Any = None) -> None:
    """Pass it a message, as the consumer would."""
    protocol_1_body = raw.payload if isinstance(raw.payload, Mapping) else None
    strategy(raw, protocol_1_body, ack or _no_answer, reject or _no_answer, consumer.on_task_message)


def _no_answer(*_args: object) -> None:
    pass
