import json
from decimal import Decimal

import pytest
from django.core.exceptions import ValidationError
from kombu.utils import json as kombu_json

from celery_resilient.core.message import Message
from celery_resilient.execution.calls import CHUNK
from django_celery_resilient.models import DeadLetter
from django_celery_resilient.operations.letters import edit_arguments
from django_celery_resilient.operations.payloads import arguments_of
from tests.commands import shop
from tests.commands.shop import fresh

pytestmark = pytest.mark.django_db


def test_an_edit_starts_the_job_over_as_new_work():
    letter = shop.letter()
    before = letter.job
    shop.steps(before, a="done")

    assert edit_arguments(letter, [8], {"card": "4242424242"}, actor="ann") == 1

    letter = fresh(letter)
    job, headers = letter.job, Message.unpack(letter.job.message).headers
    assert arguments_of(job) == ([8], {"card": "4242424242"})
    assert (letter.status, job.state, job.steps.count()) == ("replaying", "waiting", 0)
    assert job.idempotency_key != before.idempotency_key
    assert job.key == letter.key == "order-8"
    assert headers["argsrepr"] == "[8]"
    assert "4242" not in f"{headers} {job.arguments} {letter.arguments} {list(job.actions.values())}"
    assert [action.verb for action in job.actions.all()] == ["edit", "replay"]


def test_the_original_is_the_message_before_the_first_edit():
    letter = shop.letter()
    sent = bytes(letter.job.message)
    for order in (8, 9):
        edit_arguments(letter, [order], {})
        DeadLetter.objects.update(status="open")
    assert bytes(fresh(letter).original) == sent


def test_an_edit_keeps_the_rest_of_the_chain_and_the_types_of_values():
    letter = shop.letter(job={"kwargs": {"card": Decimal("1.50")}, "options": {"link": shop.plain.s()}})
    _, kwargs = json.loads(json.dumps(arguments_of(letter.job)))
    edit_arguments(letter, [8], kwargs)
    _, kwargs, embedded = kombu_json.loads(Message.unpack(fresh(letter).job.message).body)
    assert kwargs == {"card": Decimal("1.50")}
    assert embedded["callbacks"][0]["task"] == "shop.plain"


def test_what_the_sender_hid_stays_hidden():
    letter = shop.letter(job={"kwargs": {"card": None}, "options": {"argsrepr": "(hidden)"}})
    edit_arguments(letter, ["ann@example.com"], {})
    assert "ann@" not in fresh(letter).arguments


def test_a_broken_chord_is_replayed_by_supplying_its_arguments():
    assert edit_arguments(shop.letter(reason="chord_broken"), [[1, 2]], {}) == 1


@pytest.mark.parametrize(
    ("fields", "args", "kwargs", "words"),
    [
        ({}, [], {}, "missing a required argument: 'order'"),
        ({}, [1], {"crad": 1}, "unexpected keyword argument 'crad'"),
        ({}, "7", {}, "must be a list"),
        ({}, [7], [], "must be an object"),
        ({}, [object()], {}, "cannot be sent as JSON"),
        ({}, [{"__type__": "decimal", "__value__": "x"}], {}, "cannot be sent as JSON"),
        ({"replayable": False}, [7], {}, "never be run again"),
        ({"job": {"kwargs": {CHUNK: [[1], [2]]}}}, [7], {}, "chunk cannot be edited"),
        ({"status": "replaying"}, [7], {}, "no longer open"),
        ({"job": {"options": {"serializer": "pickle"}}}, [7], {}, "sent as JSON"),
    ],
)
def test_a_refused_edit_says_why_and_changes_nothing(fields, args, kwargs, words):
    letter = shop.letter(**fields)
    with pytest.raises(ValidationError, match=words):
        edit_arguments(letter, args, kwargs)
    assert (fresh(letter).job.state, fresh(letter).original) == ("dead", None)


def test_pickled_and_erased_arguments_are_not_read():
    assert arguments_of(shop.job(options={"serializer": "pickle"})) is None
    assert arguments_of(shop.job(message=None)) is None
