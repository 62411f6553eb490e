"""The shop's background work."""

from datetime import timedelta

from celery import shared_task
from django.db import transaction
from django.utils import timezone

from celery_resilient import (
    Breaker,
    Cancelled,
    PermanentError,
    Policy,
    ResilientTask,
    StepFailed,
    Verdict,
    step,
)
from resilient_demo import erp
from resilient_demo.models import Order

LARGE_ORDER = 10_000
"""Cents. A person must approve such an order."""


def order_key(order_id: int) -> str:
    return f"order-{order_id}"


class ErpTask(ResilientTask):
    # A 503, its Retry-After and a refused connection need no rule of ours. The waits are short for the show.
    policy = Policy(
        "erp",
        max_attempts=6,
        delay=4,
        max_delay=30,
        timeout=3,
        breaker=Breaker(failures=5, cooldown=4, max_cooldown=8),
    )

    def classify(self, error: BaseException) -> Verdict | None:
        return Verdict.PERMANENT if isinstance(error, erp.Refused) else None


@shared_task(base=ErpTask, bind=True, key=order_key)
def send_order(self: ErpTask, order_id: int) -> None:
    """Register the order with the ERP, however many attempts that takes."""
    order = Order.objects.select_related("product").get(pk=order_id)
    product = order.product
    try:
        erp.post("orders", self.idempotency_key, order=order_id, sku=product.sku)
    except erp.Refused as refusal:
        raise PermanentError(
            f"{refusal} To fix it, open Shop > Products > {product.name}, "
            "correct the SKU, save, and replay this letter."
        ) from refusal
    with transaction.atomic():
        if order.move_to(Order.Status.ACCEPTED, only_from=Order.Status.PLACED):
            fulfil_order.delay_on_commit(order_id)  # Both happen, or neither.


@shared_task(base=ErpTask, bind=True, key=order_key)
def fulfil_order(self: ErpTask, order_id: int) -> str:
    """Each step is done once. After a retry, a crash or a deploy, the job goes on behind the last one."""
    order = Order.objects.get(pk=order_id)

    def post(resource: str, **fields: object) -> str:
        return erp.post(resource, self.idempotency_key, order=order_id, **fields)  # A key for each step.

    def refund() -> str:
        step.run("refund", lambda: post("refunds", charge=charge))
        step.run("release", order.release, atomic=True)
        return "refunded"

    cents = step.run("reserve", order.reserve, atomic=True)
    charge = step.run("charge", lambda: post("charges", cents=cents))
    try:
        # No worker is held while a job waits for a person, or sleeps.
        if cents >= LARGE_ORDER and not step.wait_for("approval", timeout=timedelta(days=3)):
            return refund()
        step.delay("pack", timedelta(seconds=3))
        shipment = step.run("ship", lambda: post("shipments"))
        step.poll("deliver", lambda: erp.is_delivered(shipment), interval=2, max_attempts=30)
    except (StepFailed, Cancelled):
        return refund()
    step.run("close", lambda: _close(order), atomic=True)
    return "delivered"


def _close(order: Order) -> None:
    order.move_to(Order.Status.DELIVERED)
    ask_for_review.at(timezone.now() + timedelta(minutes=1), order.pk)


@shared_task(base=ResilientTask, key=order_key)
def ask_for_review(order_id: int) -> None:
    """It waits in the database until its time, so a restart of the broker cannot lose it."""
    Order.objects.filter(pk=order_id).update(review_asked=True)
