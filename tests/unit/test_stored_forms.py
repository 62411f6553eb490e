from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celery_resilient.core.durations import in_words
from celery_resilient.core.identity import JobRef, derived_id, new_id
from celery_resilient.core.message import Message
from celery_resilient.core.text import LONGEST_LABEL, capped, label, storable

any_text = st.text(st.characters(exclude_categories=()))


@given(st.binary(), st.dictionaries(st.sampled_from(["a", "b"]), any_text), st.sampled_from([1, 70_000]))
def test_a_message_is_stored_whole(body, headers, padding):
    message = Message(
        headers, {"priority": 3}, body + b"\n" * padding, "application/json", "utf-8", "q", "gzip"
    )
    assert Message.unpack(memoryview(message.pack())) == message


def test_headers_keep_the_types_that_amqp_gives_them():
    headers = {"when": datetime(2030, 1, 1, tzinfo=UTC), "raw": b"\xff", "price": Decimal("1.10")}
    assert Message.unpack(Message(headers, {}, b"", None, None, "q").pack()).headers == headers


def test_the_first_stored_format_still_opens():
    stored = b'1[{"id": "7"}, {"priority": 0}, "application/json", "utf-8", "celery", null]\n[[1], {}, {}]'
    expected = Message({"id": "7"}, {"priority": 0}, b"[[1], {}, {}]", "application/json", "utf-8", "celery")
    assert Message.unpack(stored) == expected


@pytest.mark.parametrize(
    ("header", "reference"),
    [
        ("a" * 32 + "/0", JobRef("a" * 32)),
        ("a" * 32 + "/12/replayed", JobRef("a" * 32, is_copy=True)),
        ("short/1", None),
        (["a" * 32, 1], None),
    ],
)
def test_a_job_header_is_read_strictly(header, reference):
    assert JobRef.parse(header) == reference
    assert reference is None or JobRef.parse(str(reference)) == reference


def test_job_ids_are_uuids_and_derived_ones_never_change():
    assert UUID(new_id()).version == 7
    assert derived_id("parent", 1) == "1c6bb6e693ae55ffa55205f307439d30"


@given(any_text)
def test_any_text_becomes_storable(text):
    assert b"\0" not in storable(text).encode()


def test_long_labels_fit_and_stay_different():
    first, second = label("x" * 500 + "a"), label("x" * 500 + "b")
    assert first != second
    assert len(first) == LONGEST_LABEL


def test_capped_text_keeps_both_ends():
    text = capped("start" + "." * 1000 + "end", 100)
    assert (len(text), text[:5], text[-3:]) == (100, "start", "end")


@pytest.mark.parametrize(
    ("length", "words"), [(0.25, "0.25 s"), (40, "40 s"), (300, "5 min"), (3661, "1 h 1 min"), (86460, "1 d")]
)
def test_durations_are_spelled_in_their_two_largest_units(length, words):
    assert in_words(length) == words
