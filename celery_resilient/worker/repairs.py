"""Habits of Celery's consumer that would break a tracked job's guarantees."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from amqp.exceptions import PreconditionFailed
from celery.worker import state

from celery_resilient.worker.request import Front

if TYPE_CHECKING:
    from celery_resilient.worker.node import Node


def install(node: "Node", consumer: Any) -> None:
    consumer.loop = partial(_outlive_ack_timeout, consumer.loop)
    consumer.cancel_active_requests = partial(_cancel_acked_too, consumer, consumer.cancel_active_requests)
    consumer.on_connection_error_after_connected = partial(
        _close_once, consumer, consumer.on_connection_error_after_connected
    )
    if node.backstop_folder:
        consumer.on_close = consumer.blueprint.on_close = partial(
            _keep_sent_jobs, consumer, consumer.on_close
        )


def _outlive_ack_timeout(loop: Callable[..., None], *args: Any) -> None:
    """RabbitMQ's `consumer_timeout` ends a worker. Have it reconnect instead.

    Acks cannot prevent it while the database is away, nor for messages that a busy solo or gevent
    worker has yet to read from its socket.
    """
    try:
        loop(*args)
    except PreconditionFailed as error:
        if "timed out" not in str(error):
            raise
        raise ConnectionResetError(str(error)) from error


def _cancel_acked_too(consumer: Any, cancel: Callable[[], None]) -> None:
    """A cold shutdown would wait for an `acks_late` job that has its ack, as one that it must not lose."""
    cancel()
    for request in tuple(state.active_requests):
        if isinstance(request, Front):
            request.cancel(consumer.pool)


def _close_once(consumer: Any, clean_up: Callable[[Exception], None], error: Exception) -> None:
    """Celery 5.7 closes a lost connection twice. On Redis the second time may raise, and end the worker."""
    consumer.connection._default_channel = None  # The transport closes it with its other channels.
    clean_up(error)


def _keep_sent_jobs(consumer: Any, on_close: Callable[[], None]) -> None:
    """When the broker goes, the pool forgets even the jobs that a child has, but has yet to say so."""
    jobs = getattr(consumer.pool._pool, "_cache", {})
    sent = {key: job for key, job in jobs.copy().items() if job._write_to}
    on_close()
    jobs.update({key: job for key, job in sent.items() if not job.ready() and job._write_to._is_alive()})
