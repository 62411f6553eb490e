"""Children that note their runs, and an order that uses every kind of step."""

from datetime import timedelta

from celery import shared_task

from celery_resilient import Cancelled, PermanentError, Policy, ResilientTask, StepFailed, step

DAY = 86400

ran = []
broken = set()
"""What fails for good when it is next tried."""


def do(what, value=None):
    if what in broken:
        raise PermanentError(f"{what} is broken")
    ran.append(what)
    return value


@shared_task(base=ResilientTask)
def double(number):
    return do(number, 2 * number)


@shared_task(base=ResilientTask)
def slow(name, seconds):
    step.run("begin", lambda: do(f"{name} begins"))
    try:
        step.delay("work", seconds)
    except Cancelled:
        step.run("undo", lambda: do(f"{name} undone"))
        raise
    return step.run("end", lambda: do(f"{name} ends", name))


@shared_task(base=ResilientTask)
def ship():
    return do("ship", "shipped")


@shared_task(base=ResilientTask, policy=Policy("workflows-order"), key=lambda parcels: "order-7")
def order(parcels):
    step.run("charge", lambda: do("charge"))
    try:
        approver = step.wait_for("approval", timeout=timedelta(days=3))
        labels = step.map("labels", [double.s(parcel) for parcel in parcels], concurrency=2)
        return [approver, labels, step.call("ship", ship.s())]
    except (StepFailed, Cancelled):
        step.run("refund", lambda: do("refund"))
        raise
