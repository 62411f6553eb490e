"""The shop's multi-step order on a real worker that keeps being killed."""

import pytest
from django.conf import settings
from django.core.management import call_command

from django_celery_resilient.models import DeadLetter, Job
from resilient_demo.erp_server import LOST_EVERY, Effect, Erp
from resilient_demo.services import serving
from tests.project import journal
from tests.support.stack import Stack, eventually


@pytest.fixture
def erp():
    with Erp() as server, serving(server):
        yield server


@pytest.fixture
def stack(tmp_path, redis, postgres, erp, django_db_blocker):
    django = {
        "INSTALLED_APPS": [*settings.INSTALLED_APPS, "resilient_demo"],
        "ERP_URL": erp.url,
        "CELERY_RESILIENT_LEASE": 1,
    }
    servers = {"broker": redis.fresh_url(), "database": postgres.create_database()}
    with (
        django_db_blocker.unblock(),
        Stack(tmp_path, modules=["resilient_demo.tasks"], django=django, **servers) as stack,
    ):
        call_command("migrate", run_syncdb=True, verbosity=0)
        yield stack


def test_each_step_takes_effect_once_though_the_worker_is_killed_between_every_two(stack, erp):
    from resilient_demo.models import Order, Product
    from resilient_demo.tasks import fulfil_order

    mug = Product.objects.create(name="Mug", sku="MUG-3", cents=900, stock=10)
    # The carrier loses the second parcel, so that the two orders pass through every step.
    orders = [Order.objects.create(pk=number, product=mug) for number in (1, LOST_EVERY)]
    workers = []

    def has_finished(result):
        if not (workers and workers[-1].alive):
            workers.append(stack.start_worker("-I", "tests.demo.saboteur", concurrency=1, wait=False))
        return Job.objects.filter(task_id=result.id, state__in=("succeeded", "dead")).exists()

    for order in orders:
        result = fulfil_order.delay(order.pk)
        eventually(lambda: has_finished(result), timeout=120)  # noqa: B023

    assert not DeadLetter.objects.exists(), stack.logs()
    killed_before = [kill.before for kill in journal.read("kill")]
    assert killed_before == ["charge", "pack", "ship", "deliver", "close", "refund", "release"]
    assert list(Order.objects.order_by("pk").values_list("status", flat=True)) == ["delivered", "refunded"]
    assert Product.objects.get().stock == 9
    assert Job.objects.filter(task_name__endswith="ask_for_review").count() == 1
    # Counted before the ERP looks at the idempotency key, so no repeat can hide behind one.
    assert {effect: calls for effect, calls in erp.calls.items() if effect.resource != "tracking"} == {
        Effect("charges", 1): 1,
        Effect("shipments", 1): 1,
        Effect("charges", LOST_EVERY): 1,
        Effect("shipments", LOST_EVERY): 1,
        Effect("refunds", LOST_EVERY): 1,
    }
