"""Webhooks to the merchants whose goods the shop sells. One is slow, and wants to hear of everything."""

from celery import shared_task

from celery_resilient import Policy, ResilientTask
from resilient_demo import erp

MERCHANTS = ("acorn", "birch", "cogs")
NOISY = "cogs"
_STOCKTAKING_EVERY, _SHELVES = 10, 24


@shared_task(
    base=ResilientTask,
    bind=True,
    policy=Policy("webhooks", max_rate="10/s", tenant_concurrency=1, timeout=3),
    tenant_of="merchant",  # The merchants take turns, and the slow one can fill only one slot.
    ordered_by=(
        "merchant",
        "subject",
    ),  # Nobody hears that an order is paid before hearing that it is placed.
)
def deliver(self: ResilientTask, merchant: str, subject: str, event: str) -> None:
    erp.post(f"merchants/{merchant}", self.idempotency_key, subject=subject, event=event)


def announce(order_id: int) -> None:
    """Tell the order's merchant of it, in the caller's transaction."""
    for event in ("placed", "paid"):
        deliver.delay(MERCHANTS[order_id % len(MERCHANTS)], f"order-{order_id}", event)
    if order_id % _STOCKTAKING_EVERY == 1:
        for shelf in range(_SHELVES):
            deliver.delay(NOISY, f"shelf-{shelf}", "counted")
