"""Imported by a worker whose one queue is consumed without acks."""

from celery import current_app
from kombu import Queue

current_app.amqp.queues.add(Queue("celery", no_ack=True))
