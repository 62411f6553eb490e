"""The shop's one page: a tour, the outage switch, and the latest orders."""

from uuid import UUID

from django.contrib import admin, messages
from django.contrib.auth.decorators import permission_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from celery_resilient import PermanentError
from django_celery_resilient.models import Circuit, DeadLetter, Job
from resilient_demo import erp
from resilient_demo.choices import Choices
from resilient_demo.models import Order, Product
from resilient_demo.tasks import order_key, send_order

_LATEST, _ASKED = 12, 3


def tour(request: HttpRequest) -> HttpResponse:
    orders = list(Order.objects.select_related("product").order_by("-pk")[:_LATEST])
    jobs = Job.objects.filter(key__in=[order_key(order.pk) for order in orders]).order_by("created_at")
    latest = {job.key: job for job in jobs.prefetch_related("attempts")}
    circuit = Circuit.objects.filter(policy="erp").first()
    context = {
        "title": "The shop",
        "rows": [(order, latest.get(order_key(order.pk))) for order in orders],
        "products": Product.objects.order_by("name"),
        "erp_is_down": erp.is_down(),
        "breaker": circuit.state if circuit else Circuit.State.CLOSED,
        "held": Job.objects.filter(waiting_for="breaker", state="held").count(),
        "unapproved": Job.objects.filter(waiting_for="signal", state="held").order_by("created_at")[:_ASKED],
        "letters": DeadLetter.objects.filter(status=DeadLetter.Status.OPEN).count(),
        "flower_url": Choices.read().flower_url,
    }
    return render(request, "resilient_demo/tour.html", admin.site.each_context(request) | context)


@require_POST
@permission_required("django_celery_resilient.pause_jobs", raise_exception=True)
def switch(_request: HttpRequest, *, down: bool) -> HttpResponse:
    erp.switch(down=down)
    return redirect("tour")


@require_POST
@permission_required("django_celery_resilient.signal_job", raise_exception=True)
def decide(request: HttpRequest, job_id: UUID, *, approved: bool) -> HttpResponse:
    try:
        # With one id, only the first decision on an order counts.
        is_first = Job.objects.filter(pk=job_id).signal(
            "approval", approved, id="decision", actor=request.user.get_username()
        )
    except Job.DoesNotExist:
        is_first = 0
    if is_first:
        messages.success(request, "The order will ship." if approved else "The order will be refunded.")
    else:
        messages.warning(request, "That order no longer waits for a decision.")
    return redirect("tour")


@require_POST
def buy(request: HttpRequest, product_id: int) -> HttpResponse:
    order = Order.objects.create(product=get_object_or_404(Product, pk=product_id))
    try:
        result = send_order.now(order.pk)
    except PermanentError as refusal:
        order.delete()
        messages.error(request, f"Nothing was ordered. {refusal.__cause__}")
    else:
        if result.ready():
            messages.success(request, f"The ERP took {order} while you waited.")
        else:
            messages.warning(request, f"The ERP could not take {order} yet, so it goes on in the background.")
    return redirect("tour")
