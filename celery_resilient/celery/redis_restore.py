"""Giving back what a dead worker had taken from Redis and not stored, which Kombu would leave for an hour."""

import json
from typing import Any

from celery import Celery

from celery_resilient import outages


def restore(app: Celery) -> bool:
    """Restore every unacked message that is not a plain task's. False if the broker failed.

    Kombu does not record who holds a message, so one that a live worker is storing just now is restored too.
    That is harmless, because both copies are the same job.
    """
    try:
        with app.connection_for_write() as connection:
            if connection.transport.driver_type == "redis":
                _restore(app, connection.ensure_connection(max_retries=0).default_channel)
    except Exception as error:
        outages.broker.failed(error)
        return False
    outages.broker.over()
    return True


def _restore(app: Celery, channel: Any) -> None:
    with channel.conn_or_acquire() as client:
        # Kombu adds the prefix to neither `HSCAN` nor, in every version, the commands that read a sorted set.
        for tag, stored in list(client.hscan_iter(channel.global_keyprefix + channel.unacked_key, count=500)):
            headers = json.loads(stored.decode(errors="replace"))[0].get("headers") or {}
            name = headers.get("task")
            if name and getattr(app.tasks.get(str(name)), "is_tracked", name not in app.tasks):
                channel.qos.restore_by_tag(tag, client)
