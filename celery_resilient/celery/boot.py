"""Joining a worker as it starts, with no setting for the project to write."""

import traceback
from typing import Any

from celery import signals
from celery.exceptions import ImproperlyConfigured

from celery_resilient.celery import pools
from celery_resilient.ledger import ledger
from celery_resilient.outages import retry_until_available
from celery_resilient.registry import policies_of, tracked_tasks


@signals.worker_init.connect(weak=False)
def _join(sender: Any, **_kwargs: Any) -> None:
    # Celery logs an `Exception` from a signal receiver, and would go on to run the tasks untracked.
    try:
        if tracked_tasks(sender.app):
            pools.refuse_unsupported(sender)
            _add_steps(sender)
    except (ImproperlyConfigured, ValueError) as error:
        raise SystemExit(f"celery-resilient cannot start: {error}") from None
    except Exception:
        raise SystemExit(f"celery-resilient cannot start:\n{traceback.format_exc()}") from None


def _add_steps(worker: Any) -> None:
    # Imported here, so that a web process never loads Celery's worker.
    from celery_resilient.celery import bootsteps, revoking

    ledger().storage.use_own_connections()
    retry_until_available(ledger().storage.verify)
    retry_until_available(ledger().controls.declare, policies_of(worker.app))
    ledger().controls.refresh()
    ledger().storage.close_idle()
    # Or Celery 5.6 would, after a reconnect, also consume each queue that the worker has sent to.
    queues = worker.app.amqp.queues
    queues.select(list(queues.consume_from))
    worker.resilient = None  # The consumer's step puts itself here.
    revoking.record_commands()
    worker.app.steps["worker"].add(bootsteps.LedgerLease)
    worker.app.steps["consumer"].add(bootsteps.LedgerConsumer)
