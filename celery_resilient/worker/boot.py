"""Joining a worker as it starts, with no setting for the project to write."""

import traceback
from collections import defaultdict
from typing import Any

from celery import signals
from celery.exceptions import ImproperlyConfigured

from celery_resilient.celery import pools
from celery_resilient.ledger import ledger
from celery_resilient.outages import retry_until_available
from celery_resilient.policy import Policy, declared
from celery_resilient.task import tracked_tasks


@signals.worker_init.connect(weak=False)
def _join(sender: Any, **_kwargs: Any) -> None:
    # Celery logs an `Exception` from a signal receiver, and would go on to run the tasks untracked.
    try:
        if tracked_tasks(sender.app):
            pools.refuse_unsupported(sender)
            _enlist(sender)
    except (ImproperlyConfigured, ValueError) as error:
        raise SystemExit(f"celery-resilient cannot start: {error}") from None
    except Exception:
        raise SystemExit(f"celery-resilient cannot start:\n{traceback.format_exc()}") from None


def _enlist(worker: Any) -> None:
    # Imported here, so that a web process never loads Celery's worker.
    from celery_resilient.worker import bootsteps, revoking
    from celery_resilient.worker.node import Node

    retry_until_available(ledger().storage.verify)
    retry_until_available(ledger().controls.declare, policies_of(worker.app))
    ledger().controls.refresh()
    ledger().storage.rest()
    # Or Celery 5.6 would, after a reconnect, also consume each queue that the dispatcher has sent to.
    queues = worker.app.amqp.queues
    queues.select(list(queues.consume_from))
    worker.resilient = Node(worker)
    revoking.record_commands()
    worker.app.steps["worker"].add(bootsteps.Resignation)
    worker.app.steps["consumer"].add(bootsteps.Tracking)


def policies_of(app: Any) -> dict[Policy, list[str]]:
    """Every policy that the code declares or a task names, with the names of its tasks."""
    tasks, policies = defaultdict(list), dict(declared())
    for name, task in tracked_tasks(app).items():
        if task.follows_policy:
            policies[task.code_policy.name] = task.code_policy
            tasks[task.code_policy.name].append(name)
    return {policy: tasks[name] for name, policy in policies.items()}
