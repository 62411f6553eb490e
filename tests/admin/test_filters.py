from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone
from hypothesis import given
from hypothesis import strategies as st

from django_celery_resilient import times
from django_celery_resilient.queries.durations import parse_duration, parse_moment, spell_duration
from django_celery_resilient.queries.filters import BadFilter, JobFilters, LetterFilters
from tests.admin.support import make_job, make_letter


@pytest.mark.parametrize(
    ("seconds", "spellings"),
    [
        (90, ["90", "90s", " 90 Seconds ", "1m30s", "1.5 min", "00:01:30"]),
        (300, ["5m", "5 M", "00:05:00", "0:05:00"]),
        (5400, ["1h 30m", "1h30m", "1 hour, 30 minutes", "1 hr and 30 mins"]),
        (7200, ["2 Hours", "2\N{NO-BREAK SPACE}h"]),
        (129600, ["1.5d", "1 12:00:00", "1 day, 12:00:00"]),
        (0.25, ["250ms", ".25", "0.25 s"]),
    ],
)
def test_a_duration_is_read_in_any_usual_spelling(seconds, spellings):
    assert {parse_duration(each) for each in spellings} == {timedelta(seconds=seconds)}


@pytest.mark.parametrize(
    "text", ["", "soon", "-5m", "5 months", "1h 30", "1:30", "1,5h", "nan", "1e9", "9" * 500]
)
def test_an_unclear_duration_is_refused_with_examples(text):
    with pytest.raises(ValueError, match="Write it like 90, 90s"):
        parse_duration(text)


@given(st.timedeltas(timedelta(0), timedelta(days=3650)))
def test_a_duration_is_spelled_so_that_it_reads_back_the_same(length):
    assert parse_duration(spell_duration(length)) == length


@pytest.mark.parametrize(
    "text",
    [
        "2030-01-31 14:05",
        " 2030-01-31t14:05:00 ",
        "01/31/2030 14:05",
        "2030-01-31T13:05Z",
        "2030-01-31 15:05+02:00",
    ],
)
def test_a_time_without_an_offset_is_in_the_current_zone(text):
    with timezone.override("Europe/Amsterdam"):
        assert parse_moment(text) == datetime(2030, 1, 31, 13, 5, tzinfo=UTC)


@pytest.mark.django_db
def test_a_range_includes_all_of_its_last_minute_or_day():
    for clock in ((14, 4, 59), (14, 5, 0), (14, 5, 59), (14, 6, 0)):
        make_letter(died_at=datetime(2020, 1, 31, *clock, tzinfo=UTC))
    assert LetterFilters({"since": "2020-01-31 14:05", "until": "2020-01-31 14:05"}).apply().count() == 2
    assert LetterFilters({"since": "2020-01-31", "until": "31 January 2020"}).apply().count() == 4


@pytest.mark.django_db
@pytest.mark.parametrize(
    "data",
    [
        {"reason": " Timed OUT "},
        {"reason": ["timeout", "crashed"]},
        {"Task": " shop.other "},
        {"policy": "(none)"},
        {"queue": "slow"},
        {"partition": "acme"},
        {"status": "Resolved"},
        {"since": "10 minutes ago"},
        {"key": "order-7"},
        {"q": "Order #7"},
        {"q": "0A" * 16},
        {"task-id": "0a0a0a0a-0a0a-0a0a-0a0a-0a0a0a0a0a0a", "task": None},
    ],
    ids=str,
)
def test_each_filter_chooses_its_rows_now_and_once_stored(data):
    make_letter(died_at=times.now(-3600), key="order-77")
    labels = {"task_name": "shop.other", "policy": "", "queue": "slow", "partition": "acme", "key": "order-7"}
    wanted = make_letter(
        reason="timeout", status="resolved", task_id="0a0a0a0a-0a0a-0a0a-0a0a-0a0a0a0a0a0a", **labels
    )
    assert (
        list(LetterFilters(data).apply())
        == list(LetterFilters(LetterFilters(data).stored()).apply())
        == [wanted]
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"tsak": "x"}, "no filter “tsak”. Try: task"),
        ({"task": " "}, "task: Give a value"),
        ({"ids": []}, "ids: Give a value"),
        ({"ids": ","}, "ids: Give between 1 and"),
        ({"ids": "1,x"}, "“x” is not an id"),
        ({"reason": "timeot"}, "“timeot” is not one of: permanent"),
        ({"status": ","}, "is not one of"),
        ({"since": "2030-13-45"}, "is not a time"),
        ({"since": "2030"}, "is not a time"),
        ({"until": "9999-12-31"}, "is not a time"),
        ({"since": "1h", "until": "2h"}, "before its start"),
    ],
    ids=str,
)
def test_a_bad_filter_is_refused_rather_than_dropped(data, message):
    with pytest.raises(BadFilter, match=message):
        LetterFilters(data).apply()


@pytest.mark.django_db
def test_a_workflow_is_its_first_job_and_those_that_name_it():
    first = make_job()
    second, _stranger = make_job(root_id=first.task_id), make_job()
    assert set(JobFilters({"root": first.task_id}).apply()) == {first, second}
