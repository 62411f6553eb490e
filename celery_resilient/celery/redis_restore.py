"""Giving back what a dead worker had taken from Redis and not stored, which Kombu would leave for an hour."""

import json
from typing import Any

from celery import Celery

from celery_resilient import outages
from celery_resilient.core.identity import HEADER
from celery_resilient.core.text import label
from celery_resilient.execution import describe
from celery_resilient.ledger import ledger


def restore(app: Celery) -> bool:
    """Restore the unacked messages that this app's workers store as jobs. False if the broker failed.

    Kombu does not record who holds a message, so one that a live worker is storing just now is restored too.
    That is harmless, because both copies are the same job. Any other message would run twice, so it is left.
    """
    queues = {queue for name, queue in ledger().fleet.served_queues() if name == describe.app_name(app)}
    try:
        with app.connection_for_write() as connection:
            if connection.transport.driver_type == "redis":
                _restore(app, queues, connection.ensure_connection(max_retries=0).default_channel)
    except Exception as error:
        outages.broker.failed(error)
        return False
    outages.broker.over()
    return True


def _restore(app: Celery, queues: set[str], channel: Any) -> None:
    with channel.conn_or_acquire() as client:
        # Kombu adds the prefix to neither `HSCAN` nor, in every version, the commands that read a sorted set.
        for tag, stored in list(client.hscan_iter(channel.global_keyprefix + channel.unacked_key, count=500)):
            message, exchange, routing_key = json.loads(stored.decode(errors="replace"))
            headers = message.get("headers") or {}
            task = app.tasks.get(str(headers.get("task")))
            is_tracked = getattr(task, "is_tracked", False) if task else HEADER in headers
            # Only without an exchange is the routing key a queue's name.
            if is_tracked and (exchange or label(routing_key) in queues):
                channel.qos.restore_by_tag(tag, client)
