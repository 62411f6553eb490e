"""A shop whose troubles last until a test notes, in the journal, that they are over."""

from celery import shared_task

from celery_resilient import Breaker, Policy, ResilientTask, step
from tests.project.journal import note, read

Policy("erp", max_attempts=6, delay=3600, max_delay=7200)
Policy("carrier", delay=0.1, breaker=Breaker(failures=3, cooldown=600))
Policy("mail", max_attempts=2, delay=0.05)


def until(trouble_ends, error):
    if not read(trouble_ends):
        raise error


def order_key(order_id, **_others):
    return f"order-{order_id}"


@shared_task(base=ResilientTask, name="shop.send_order", policy="erp", key=order_key)
def send_order(order_id):
    until("erp is back", ConnectionError("erp.example refused the connection"))


@shared_task(base=ResilientTask, name="shop.book_parcel", policy="carrier", key=order_key)
def book_parcel(order_id):
    until("carrier is back", ConnectionError("carrier.example refused the connection"))


@shared_task(base=ResilientTask, name="shop.send_receipt", policy="mail")
def send_receipt(name):
    note(name)
    raise ConnectionError("the mail server is away")


def _broken_by_the_deploy(name):
    @shared_task(base=ResilientTask, name=f"shop.{name}", key=order_key)
    def task(order_id):
        until("deploy is fixed", KeyError(f"price_of_{order_id}"))
        note("recovered", task=name, order_id=order_id)

    return task


DEPLOYED = [
    _broken_by_the_deploy(name)
    for name in ("invoice", "restock", "reindex", "award_points", "export_ledger", "update_feed")
]


@shared_task(base=ResilientTask, name="shop.look_up_price")
def look_up_price(sku):
    until("price is listed", KeyError(sku))


@shared_task(base=ResilientTask, name="shop.ship")
def ship(country, api_key):
    note("shipped", to={"NL": "Netherlands"}[country], api_key=api_key)


@shared_task(base=ResilientTask, name="shop.check_stock", key=order_key)
def check_stock(order_id):
    return order_id


@shared_task(base=ResilientTask, name="shop.fulfil", policy="mail", key=order_key)
def fulfil(order_id, card_token):
    def charge():
        if note(f"charge {order_id}") == 1:
            raise ConnectionError(f"https://pay.example/charge?token={card_token} reset the connection")
        return {"receipt": "rcpt_5521"}

    step.run("reserve", lambda: note(f"reserve {order_id}"))
    step.run("charge", charge)
    step.delay("cool-off", 0.1)
    step.run("label", lambda: until(f"label {order_id} is fixed", KeyError("postcode")))
