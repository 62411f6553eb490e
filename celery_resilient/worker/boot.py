"""Joining a worker as it starts, with no setting for the project to write."""

from collections import defaultdict
from functools import partial
from typing import Any

from celery import bootsteps, signals
from celery.exceptions import ImproperlyConfigured

from celery_resilient import clock
from celery_resilient.ledger import ledger
from celery_resilient.outages import patiently
from celery_resilient.policy import Policy, declared
from celery_resilient.task import tracked_tasks


@signals.worker_init.connect(weak=False)
def _join(sender: Any, **_kwargs: Any) -> None:
    if not tracked_tasks(sender.app):
        return
    # Imported here, so that a web process never loads Celery's worker.
    from celery_resilient.worker import revoking
    from celery_resilient.worker.node import Node

    try:
        patiently(ledger().storage.verify)
        patiently(ledger().controls.declare, policies_of(sender.app))
        ledger().controls.refresh()
        sender.resilient = Node(sender)
    except (ImproperlyConfigured, ValueError) as error:
        # Celery logs an `Exception` from a signal receiver, and starts all the same.
        raise SystemExit(f"celery-resilient cannot start: {error}") from None
    ledger().storage.rest()
    revoking.record_commands()
    sender.app.steps["worker"].add(Resignation)
    sender.app.steps["consumer"].add(Tracking)


def policies_of(app: Any) -> dict[Policy, list[str]]:
    """Every policy that the code declares or a task names, with the names of its tasks."""
    tasks, policies = defaultdict(list), dict(declared())
    for name, task in tracked_tasks(app).items():
        if task.follows_policy:
            policies[task.code_policy.name] = task.code_policy
            tasks[task.code_policy.name].append(name)
    return {policy: tasks[name] for name, policy in policies.items()}


class Resignation(bootsteps.StartStopStep):
    """Stops last of the worker's steps, so that the lease outlives the jobs that are draining."""

    def include(self, worker: Any) -> bool:
        if joined := hasattr(worker, "resilient"):
            worker.steps.insert(0, self)
        return joined

    def stop(self, worker: Any) -> None:
        worker.resilient.stop(warm=True)

    def terminate(self, worker: Any) -> None:
        worker.resilient.stop(warm=False)


class Tracking(bootsteps.StartStopStep):
    """Starts with the consumer, and again each time that it reconnects."""

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def include_if(self, consumer: Any) -> bool:
        return hasattr(consumer.controller, "resilient")

    def create(self, consumer: Any) -> None:
        from celery_resilient.worker.reception import Reception

        node = consumer.controller.resilient
        node.attach(consumer)
        Reception(node, consumer).install()
        if node.backstop_folder:
            consumer.pool.flush = partial(_flush_unsent, consumer.pool, consumer.pool.flush)

    def start(self, consumer: Any) -> None:
        node = consumer.controller.resilient
        node.start()
        if consumer.restart_count > 0:
            node.keeper.restore_prefetched(clock.now())

    def register_with_event_loop(self, consumer: Any, hub: Any) -> None:
        consumer.controller.resilient.courier.listen(hub)


def _flush_unsent(pool: Any, flush: Any) -> None:
    """When the broker goes, Celery forgets even the jobs that a child has but has not yet said so."""
    jobs = getattr(pool._pool, "_cache", {})
    with_children = {key: job for key, job in jobs.items() if getattr(job, "_write_to", None)}
    flush()
    jobs.update(
        {key: job for key, job in with_children.items() if not job.ready() and job._write_to._is_alive()}
    )
