"""Acking the messages of jobs that take long to run, or to start, well before any broker's timeout."""

from typing import TYPE_CHECKING

from celery_resilient.core import clock
from celery_resilient.core.decision import Cause
from celery_resilient.ledger import ledger

if TYPE_CHECKING:
    from celery_resilient.worker.node import Node
    from celery_resilient.worker.request import Front

SWEEP = 0.25
"""Seconds between looks. A job that is over sooner is acked at its end, which costs no query."""

_LEASES_AT_MOST = 6


def sweep(node: "Node") -> None:
    now = clock.now()
    long_ago = now - _LEASES_AT_MOST * node.lease
    unacked = [request for request in node.requests() if not (request.recorded or request.settled)]
    # People choose `acks_late` also so that a busy worker reserves no more, and an ack would let it.
    running = [
        request
        for request in unacked
        if request.time_start
        and (request.received_at < long_ago if request.task.acks_late else request.time_start < now - SWEEP)
    ]
    unstarted = [request for request in unacked if not request.time_start and request.received_at < long_ago]
    for request in _claimed(running) + _backed_up(unstarted, due_at=now + node.lease):
        if request.task.acks_late or not request.time_start:
            node.courier.narrow_window_for(request)
        request.free_message()


def _claimed(requests: list["Front"]) -> list["Front"]:
    tickets = [request.delivery.ticket for request in requests]
    tokens = ledger().intake.claimed(tickets) if tickets else set()
    return [request for request in requests if request.delivery.ticket.token in tokens]


def _backed_up(requests: list["Front"], due_at: float) -> list["Front"]:
    """The worker keeps them. The ledger sends them out again if they are still unclaimed when due."""
    unknown = [request for request in requests if not request.delivery.ticket.stamp.generation]
    if unknown:
        parcels = [request.parcel(due_at, Cause.REQUEUE)._replace(may_repeat=False) for request in unknown]
        ledger().intake.back_up(parcels)
    return requests
