"""Joining a worker as it starts, with no setting for the project to write."""

import traceback
from contextlib import suppress
from typing import Any

from celery import signals
from celery.exceptions import ImproperlyConfigured

from celery_resilient.celery import forwarding, pools
from celery_resilient.ledger import LedgerUnavailable, is_installed, ledger
from celery_resilient.outages import retry_until_available
from celery_resilient.registry import policies_of, tracked_tasks


@signals.worker_init.connect(weak=False)
def _join(sender: Any, **_kwargs: Any) -> None:
    # Celery logs an `Exception` from a signal receiver, and would go on to run the tasks untracked.
    try:
        if tracked_tasks(sender.app):
            _prepare(sender)
    except (ImproperlyConfigured, ValueError) as error:
        raise SystemExit(f"celery-resilient cannot start: {error}") from None
    except Exception:
        raise SystemExit(f"celery-resilient cannot start:\n{traceback.format_exc()}") from None


def _prepare(worker: Any) -> None:
    needs_ledger = forwarding.serves_tracked_tasks(worker.app)
    if not (needs_ledger or (is_installed() and ledger().storage.is_configured())):
        forwarding.forward_tracked_tasks(worker.app)
        return
    pools.refuse_unsupported(worker)
    ledger().storage.use_own_connections()
    if needs_ledger:
        retry_until_available(_open_ledger, worker.app)
    else:
        # Its tasks need not wait for the database. Its services do, in case a job is sent to its queues.
        with suppress(LedgerUnavailable):
            _open_ledger(worker.app)
    ledger().storage.close_idle()
    _add_steps(worker)


def _open_ledger(app: Any) -> None:
    ledger().storage.verify()
    ledger().controls.declare(policies_of(app))
    ledger().controls.refresh()


def _add_steps(worker: Any) -> None:
    # Imported here, so that a web process never loads Celery's worker.
    from celery_resilient.celery import bootsteps, revoking

    # Or Celery 5.6 would, after a reconnect, also consume each queue that the worker has sent to.
    queues = worker.app.amqp.queues
    queues.select(list(queues.consume_from))
    worker.resilient = None  # The consumer's step puts itself here.
    revoking.record_commands()
    worker.app.steps["worker"].add(bootsteps.LedgerLease)
    worker.app.steps["consumer"].add(bootsteps.LedgerConsumer)
