"""A step's value comes back as it was, even if it looks like one of Kombu's envelopes."""

from datetime import date
from decimal import Decimal

import pytest

from celery_resilient import step
from django_celery_resilient.models import Step

INVOICE = {"__type__": "Invoice", "__value__": 7}


def after_a_sleep(value, seen):
    seen.append(step.run("a", lambda: value))
    step.delay("nap", 60)


@pytest.mark.parametrize(
    "value",
    [
        INVOICE,
        {"__type__": "decimal", "__value__": 7},
        {"__type__": ["a", "list"], "__value__": None},
        {"__type__": "celery_resilient.dict", "__value__": [["a", 1]]},
        [{"in": {"__type__": "date", "__value__": {"__type__": "bytes", "__value__": Decimal("1.5")}}}],
    ],
    ids=repr,
)
def test_a_value_like_an_envelope_comes_back_as_it_was(resilient, start, value):
    seen = []
    start(lambda: after_a_sleep(value, seen))
    resilient.drain()
    assert repr(seen) == repr([value, value])


@pytest.mark.parametrize(
    ("stored", "value"),
    [
        ('{"total": {"__type__": "decimal", "__value__": "1.50"}}', {"total": Decimal("1.50")}),
        ('[{"__type__": "date", "__value__": "2030-05-01"}]', [date(2030, 5, 1)]),
        ('{"__type__": "base64", "__value__": "/w=="}', b"\xff"),
        ('{"__type__": "Invoice", "__value__": 7}', INVOICE),
    ],
)
def test_a_value_that_the_first_release_stored_is_read(resilient, start, stored, value):
    seen = []
    start(lambda: after_a_sleep(None, seen))
    resilient.advance()
    Step.objects.filter(key="a").update(value=stored)
    resilient.drain()
    assert seen == [None, value]
