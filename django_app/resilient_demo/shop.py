"""Opening the shop, and its customers."""

import logging
import threading
from itertools import cycle

from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import Error, close_old_connections, transaction

from resilient_demo import webhooks
from resilient_demo.models import Order, Product
from resilient_demo.tasks import send_order

logger = logging.getLogger(__name__)

USERNAME = "demo"
_FIRST_RUSH, _SECONDS_APART = 8, 2

# The lamp's SKU is mistyped, so that its orders become dead letters until a visitor corrects it.
_CATALOGUE = (
    ("Kettle", "KETTLE-1", 3900),
    ("Lamp", "LMAP-2", 5400),
    ("Mug", "MUG-3", 900),
    ("Rug", "RUG-4", 12000),
    ("Teapot", "TEAPOT-5", 2700),
)


def prepare(password: str) -> None:
    call_command("migrate", run_syncdb=True, verbosity=0)
    visitor, _ = User.objects.get_or_create(
        username=USERNAME, defaults={"is_staff": True, "is_superuser": True}
    )
    visitor.set_password(password)
    visitor.save()
    for name, sku, cents in _CATALOGUE:
        Product.objects.update_or_create(name=name, defaults={"sku": sku, "cents": cents})


@transaction.atomic
def place_order(product: Product) -> None:
    order = Order.objects.create(product=product)
    send_order.delay_on_commit(order.pk)
    webhooks.announce(order.pk)


def let_customers_in(closing: threading.Event) -> None:
    for count, product in enumerate(cycle(Product.objects.order_by("pk"))):
        if closing.wait(0 if count < _FIRST_RUSH else _SECONDS_APART):
            return
        try:
            place_order(product)
        except Error as error:
            logger.warning("A customer could not order: %s", error)
            close_old_connections()
