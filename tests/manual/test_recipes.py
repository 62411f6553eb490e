"""The recipes for a flaky API and for moving over, against what their text says."""

from datetime import timedelta
from unittest import mock

import pytest
import requests

from django_celery_resilient.models import Job
from tests.manual.pages import example


def answer(status, **headers):
    response = requests.Response()
    response.status_code, response._content = status, b'{"tracking_number": "T1"}'
    response.headers.update(headers)
    return response


@pytest.fixture
def recipes():
    return example("recipes", 0, 2)


@pytest.fixture
def carrier():
    with mock.patch("requests.post") as post:
        yield post


def test_a_parcel_is_booked_under_one_key_through_each_kind_of_failure(resilient, recipes, carrier):
    slow_down = answer(429, **{"Retry-After": "900"})
    carrier.side_effect = [answer(503), slow_down, requests.ReadTimeout(), answer(200)]
    result = recipes.book_parcel.delay_on_commit(7)
    resilient.drain()
    assert result.get() == "T1"
    assert resilient.job().waits[1] >= 900
    assert len({call.kwargs["headers"]["Idempotency-Key"] for call in carrier.call_args_list}) == 1


def test_a_refused_parcel_is_a_letter_at_once(resilient, recipes, carrier):
    carrier.return_value = answer(404)
    recipes.book_parcel.delay_on_commit(7)
    resilient.drain()
    assert (resilient.letter().key, carrier.call_count) == ("parcel-7", 1)


def test_an_outage_of_hours_costs_no_letter(resilient, recipes, carrier):
    carrier.return_value = answer(503)
    for parcel in range(6):
        recipes.book_parcel.delay_on_commit(parcel)
    resilient.advance(timedelta(hours=2))
    carrier.return_value = answer(200)
    resilient.drain()
    assert Job.objects.filter(state="succeeded").count() == 6


@pytest.mark.parametrize(("status", "calls"), [(503, 6), (404, 1)])
def test_the_moved_task_keeps_its_attempts_and_gives_up_on_a_404(resilient, recipes, status, calls):
    with mock.patch("requests.get", return_value=answer(status)) as get:
        recipes.fetch_rates.delay("https://rates.example.com")
        resilient.drain()
    assert (get.call_count, len(resilient.letters())) == (calls, 1)
