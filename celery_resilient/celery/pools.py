"""The pools on which a worker cannot keep its guarantees."""

from typing import Any

from celery.concurrency import get_implementation
from celery.exceptions import ImproperlyConfigured


def refuse_unsupported(worker: Any) -> None:
    """Raise `ImproperlyConfigured` for eventlet. At `worker_init`, `pool_cls` may still be a name."""
    if any(
        base.__module__ == "celery.concurrency.eventlet"
        for base in get_implementation(worker.pool_cls).__mro__
    ):
        raise ImproperlyConfigured(
            "the eventlet pool is not supported. On it a timeout cannot stop a body, and a busy body stops "
            "the worker's heartbeat, so a job would run twice at once. Use --pool=gevent, threads or prefork"
        )
