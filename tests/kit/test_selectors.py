"""Options that pick a value from a call: a function, a parameter's name, or several names."""

from contextlib import nullcontext

import pytest
from celery import Celery, shared_task
from django.db import transaction

from celery_resilient import ResilientTask, TrackedTask

pytestmark = pytest.mark.django_db


@shared_task(base=ResilientTask, key=("shop", "order"), partition="region")
def ship(shop, order, region="eu"):
    pass


@shared_task(base=TrackedTask, bind=True, key="order", partition=lambda order: 1 / 0)
def bill(self, order):
    pass


@pytest.mark.parametrize(("args", "kwargs"), [(("a:b", 7), {}), ((), {"order": 7, "shop": "a:b"})])
def test_names_pick_arguments_however_they_are_passed(resilient, args, kwargs):
    job = resilient.job(ship.delay(*args, **kwargs)).row
    assert (job.key, job.partition) == (r"a\:b:7", "eu")


def test_a_fault_in_key_or_partition_costs_no_job(resilient):
    bill.delay(7)
    resilient.drain()
    job = resilient.job()
    assert (job.state, job.row.key, job.row.partition) == ("succeeded", "7", "")


@shared_task(base=ResilientTask, tenant_of=lambda order: order["shop"])
def pack(order):
    pass


@pytest.mark.parametrize("around", [nullcontext, transaction.atomic])
def test_a_fault_in_a_flow_control_option_fails_the_call(resilient, around):
    with around(), pytest.raises(KeyError, match="shop"):
        pack.delay({})


def test_such_a_fault_in_a_successor_makes_a_letter_of_the_successor(resilient):
    (ship.si("a", 7) | pack.si({})).delay()
    resilient.drain()
    assert (resilient.job(ship).state, resilient.letter().task_name) == ("succeeded", pack.name)


@pytest.mark.parametrize("option", ["key", "partition", "tenant_of", "ordered_by"])
@pytest.mark.parametrize("bind", [True, False])
@pytest.mark.parametrize(
    ("selector", "error", "text"),
    [
        ("Order_ID", ValueError, "Did you mean 'order_id'"),
        (("order_id", "shp"), ValueError, "'shp', which is not one of its parameters"),
        ((), TypeError, "tuple of names"),
        (7, TypeError, "tuple of names"),
    ],
)
def test_a_bad_option_is_refused_where_the_task_is_made(selector, error, text, bind, option):
    def function(shop, order_id):
        pass

    with pytest.raises(error, match=text):
        Celery(set_as_current=False).task(
            function,
            base=ResilientTask,
            policy="named",
            bind=bind,
            lazy=False,
            shared=False,
            **{option: selector},
        )
