"""Patches for the behaviour of Celery's consumer that would break a tracked job's guarantees."""

from collections.abc import Callable
from functools import partial
from typing import Any

from amqp.exceptions import PreconditionFailed


def install(consumer: Any, *, is_prefork: bool, after_close: Callable[[], None]) -> None:
    """Install them. `after_close` is called once Celery has silently dropped its reserved requests."""
    consumer.loop = partial(_outlive_ack_timeout, consumer.loop)
    consumer.on_connection_error_after_connected = partial(
        _close_once, consumer, consumer.on_connection_error_after_connected
    )
    close = partial(_keep_sent_jobs, consumer, consumer.on_close) if is_prefork else consumer.on_close

    def on_close() -> None:
        close()
        after_close()

    consumer.on_close = consumer.blueprint.on_close = on_close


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


def _close_once(consumer: Any, clean_up: Callable[[Exception], None], error: Exception) -> None:
    """Clean up a lost connection without closing its default channel.

    Celery 5.7 closes a lost connection twice. On Redis the second time may raise, and end the worker.
    """
    consumer.connection._default_channel = None  # The transport closes it with its other channels.
    clean_up(error)


def _keep_sent_jobs(consumer: Any, on_close: Callable[[], None]) -> None:
    """Call `on_close`, and keep in the pool the jobs that were sent to children which it still has.

    When the broker goes, the pool forgets even the jobs that a child has, but has yet to say so. If that
    child has died, its successor then gets its pipe, and runs such a job again or hangs on half of it.
    """
    pool = consumer.pool._pool
    # A job that was put back when its child died names that child's successor, which does not have it.
    put_back, jobs = tuple(getattr(pool, "outbound_buffer", ())), getattr(pool, "_cache", {})
    sent = {job: job._write_to for job in tuple(jobs.values()) if job._write_to and job not in put_back}
    for job in sent:
        job.discard = lambda: None
    try:
        on_close()
    finally:
        for job, child in sent.items():
            del job.discard
            if child not in pool._pool:
                if not job.accepted():
                    job.discard()
            elif not job.ready():  # Celery 5.6 would send the child another job, to wait behind this one.
                pool._busy_workers.add(child.inqW_fd)
