"""Giving back what a dead worker had prefetched from Redis, which Kombu would leave for an hour."""

import json
from collections.abc import Container
from typing import Any

from celery import Celery

from celery_resilient import outages


def restore(app: Celery, tasks: Container[str], before: float) -> bool:
    """Restore the unacked messages of tracked tasks that were delivered before a time. False if it failed.

    Kombu does not record who holds a message, so a live worker's are restored too. That is harmless,
    because only one copy can claim the job.
    """
    try:
        with app.connection_for_write() as connection:
            if connection.transport.driver_type == "redis":
                _restore(connection.ensure_connection(max_retries=0).default_channel, tasks, before)
    except Exception as error:
        outages.broker.failed(error)
        return False
    outages.broker.over()
    return True


def _restore(channel: Any, tasks: Container[str], before: float) -> None:
    with channel.conn_or_acquire() as client:
        # Newest first, because each goes to the head of its queue.
        for tag in client.zrevrangebyscore(channel.unacked_index_key, before, 0):
            stored = client.hget(channel.unacked_key, tag)
            headers = stored and json.loads(stored.decode(errors="replace"))[0].get("headers")
            if headers and headers.get("task") in tasks:
                channel.qos.restore_by_tag(tag, client)
