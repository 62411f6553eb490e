"""What people type is understood, or refused with its reason."""

from datetime import UTC, datetime
from urllib.error import HTTPError

import pytest
from django.utils import timezone, translation
from django.utils.html import strip_tags

from celery_resilient.core import clock
from django_celery_resilient.models import Job, Pause, ReplayBatch, RetryPolicy
from django_celery_resilient.operations.policies import overrides
from django_celery_resilient.queries.durations import parse_moment
from django_celery_resilient.queries.filters import LetterFilters
from django_celery_resilient.templatetags.resilient_admin import moment
from tests.admin.support import confirm, make_job, make_letter, text, url

pytestmark = pytest.mark.django_db

AFTERNOON = datetime(2031, 1, 4, 15, tzinfo=UTC)


@pytest.fixture
def afternoon():
    with clock.replaced(AFTERNOON.timestamp):
        yield


def save(client, field, typed):
    row = RetryPolicy.objects.create(name="vendor")
    page = client.post(url("retrypolicy_change", row.pk), {field: typed}, follow=True)
    return overrides(RetryPolicy.objects.get(pk=row.pk))[field], text(page)


@pytest.mark.parametrize(
    ("field", "typed", "saved"),
    [
        ("max_attempts", " 1,000 ", 1000),
        ("multiplier", "1,5", 1.5),
        ("release_per_second", "0,5", 0.5),
        ("delays", "10s 5m 1h", [10, 300, 3600]),
        ("delays", "10 20 30", [10, 20, 30]),
        ("delays", "10,30,60", [10, 30, 60]),
        ("delays", "10s,1h 30m; 2 hours", [10, 5400, 7200]),
        (
            "fail_on",
            "KeyError socket.timeout vendor.sdk.Error",
            ["KeyError", "socket.timeout", "vendor.sdk.Error"],
        ),
    ],
)
def test_a_policys_field_is_read_as_it_was_meant(admin_client, field, typed, saved):
    assert save(admin_client, field, typed)[0] == saved


@pytest.mark.parametrize(
    ("field", "typed", "reason"),
    [
        ("max_attempts", "50-", "must be an integer"),
        ("multiplier", "1,500", "Write 1500 or 1.500"),
        ("delays", "1,5m", "Write 1.5m for a fraction"),
        ("delays", "10s 1m 30s", "is not a duration"),
        ("delay", "10s 5m", "is not a duration"),
        ("fail_on", "HTTPError", f"{HTTPError.__module__}.HTTPError"),
        ("retry_on", "urllib.error.HttpError", f"{HTTPError.__module__}.HTTPError"),
    ],
)
def test_a_policys_field_that_is_unclear_is_refused(admin_client, field, typed, reason):
    make_letter(error_type="urllib.error.HTTPError")
    saved, shown = save(admin_client, field, typed)
    assert saved is None
    assert reason in shown


def test_a_rate_takes_a_decimal_comma(admin_client):
    make_letter()
    confirm(admin_client, url("deadletter_replay"), per_second="0,5")
    assert ReplayBatch.objects.get().per_second == 0.5


@pytest.mark.parametrize("language", ["en", "de"])
@pytest.mark.parametrize("year", [2031, 2029])
def test_a_time_copied_from_a_page_chooses_that_whole_second(afternoon, language, year):
    died_at = datetime(year, 3, 4, 12, 11, 58, 700_000, tzinfo=UTC)
    wanted, _ = make_letter(died_at=died_at), make_letter(died_at=died_at.replace(second=59))
    with translation.override(language), timezone.override("Asia/Kolkata"):
        filters = LetterFilters(dict.fromkeys(("since", "until"), strip_tags(moment(died_at))))
        assert list(filters.apply()) == list(LetterFilters(filters.stored()).apply()) == [wanted]


@pytest.mark.parametrize(
    ("typed", "day", "hour"),
    [
        ("01:00", 5, 1),
        ("16:00", 4, 16),
        ("Tomorrow 06:00", 5, 6),
        ("tomorrow at 6pm", 5, 18),
        ("6 January 7:00", 6, 7),
    ],
)
def test_a_pause_and_a_postponement_take_a_time_of_day(afternoon, admin_client, typed, day, hour):
    make_job(due_at=AFTERNOON)
    confirm(admin_client, url("job_postpone"), seconds=typed)
    admin_client.post(url("pause_add"), {"until": typed})
    assert Job.objects.get().due_at == Pause.objects.get().until == AFTERNOON.replace(day=day, hour=hour)


@pytest.mark.parametrize(
    ("typed", "reason"), [("yesterday", "in the future"), ("14:30:00", "a length or a time")]
)
def test_a_postponement_that_is_past_or_unclear_is_refused(admin_client, typed, reason):
    make_job()
    assert reason in text(confirm(admin_client, url("job_postpone"), seconds=typed))


@pytest.mark.parametrize("typed", ["25:00", "13pm", "Feb 30", "Jan 4 5", "someday 06:00"])
def test_an_impossible_time_is_refused(typed):
    with pytest.raises(ValueError, match="is not a time"):
        parse_moment(typed, ahead=True)


@pytest.mark.parametrize("name", ["pause_add", "job_postpone", "job_changelist", "deadletter_changelist"])
def test_a_form_that_takes_a_time_names_its_zone(admin_client, settings, name):
    settings.TIME_ZONE = "Asia/Kolkata"
    make_job()
    assert "Times are in Asia/Kolkata." in text(admin_client.get(url(name)))


@pytest.mark.parametrize("typed", ["81234", "#81234", " # 81234 "])
def test_a_number_finds_the_keys_that_end_in_it(admin_client, typed):
    wanted, _ = make_job(key="order-81234"), make_job(key="order-181234")
    assert admin_client.get(url("job_changelist", q=typed)).context["listing"].rows == [wanted]


def test_a_search_says_when_other_filters_hide_its_letter(admin_client):
    make_letter(key="order-7", status="resolved")
    assert "other filters hide" in text(admin_client.get(url("deadletter_changelist", q="7", status="open")))
    assert "may not have died" in text(admin_client.get(url("deadletter_changelist", q="8", status="open")))


@pytest.mark.parametrize("kind", ["bytes", "base64", "datetime", "uuid", "unknown"])
def test_a_tagged_argument_that_cannot_be_decoded_is_refused(admin_client, kind):
    data = {"args": f'[{{"__type__": "{kind}", "__value__": 5}}]', "kwargs": "{}"}
    assert "cannot be sent as JSON" in text(admin_client.post(url("deadletter_edit", make_letter().pk), data))
