from dataclasses import asdict
from datetime import timedelta

import pytest

from celery_resilient import policy as code
from celery_resilient.policy import DEFAULTS, Policy
from django_celery_resilient.admin.policy_form import SECTIONS
from django_celery_resilient.admin.schedule import FOLLOWED, SHOWN, schedule
from django_celery_resilient.models import RetryPolicy
from django_celery_resilient.operations.policies import FIELDS, overrides
from tests.admin.support import text, url


@pytest.fixture
def row(db):
    """A policy that only a worker's code declares."""
    declared = asdict(DEFAULTS.override(name="vendor", max_attempts=6, delay=2))
    return RetryPolicy.objects.create(name="vendor", declared=declared, tasks=["shop.send_order"])


def save(client, row, **fields):
    response = client.post(url("retrypolicy_change", row.pk), fields, follow=True)
    row.refresh_from_db()
    return response


def test_the_form_has_a_line_for_every_field():
    assert sorted(name for names in SECTIONS.values() for name in names) == sorted(FIELDS)


def test_a_policy_of_the_code_is_listed_without_anyone_creating_it(admin_client, monkeypatch):
    monkeypatch.setattr(code, "_declared", dict(code.declared()))
    Policy("brand-new", max_attempts=7, delay=90)
    assert "brand-new 7 1m 30s" in text(admin_client.get(url("retrypolicy_changelist")))


def test_the_codes_value_is_beside_each_field(admin_client, row):
    shown = text(admin_client.get(url("retrypolicy_change", row.pk)))
    assert "Max attempts Code: 6" in shown
    assert "Delay Code: 2s" in shown


def test_only_filled_fields_are_saved_and_saving_the_page_again_changes_nothing(admin_client, row):
    page = save(
        admin_client, row, max_delay="1h 30m", delays="10s, 5m,", retry_on=" a.B  c.D", breaker="false"
    )
    saved = {name: value for name, value in overrides(row).items() if value is not None}
    assert saved == {"max_delay": 5400, "delays": [10, 300], "retry_on": ["a.B", "c.D"], "breaker": False}
    save(
        admin_client,
        row,
        **{field.name: field.value() for field in page.context["form"] if field.value() is not None},
    )
    assert row.changes.count() == 1


@pytest.mark.parametrize(
    ("fields", "at_fault", "reason"),
    [
        ({"max_attempts": "0"}, "max_attempts", "from 1 to"),
        ({"max_delay": "1s"}, "delay", "delay (2 s) is longer than max_delay (1 s)"),
        ({"timeout": "0"}, "timeout", "longer than 0 seconds"),
        ({"deadline": "soon"}, "deadline", "is not a duration"),
        ({"delays": "5s, never"}, "delays", "“never” is not a duration"),
        ({"multiplier": "0.5"}, "multiplier", "1 or more"),
        ({"retry_on": "a.B", "fail_on": "a.B"}, "fail_on", "both list a.B"),
        ({"retry_on": "os.system('x')"}, "retry_on", "dotted names"),
        ({"breaker_cooldown": "1h"}, "breaker_cooldown", "raise max_cooldown"),
    ],
    ids=str,
)
def test_an_impossible_policy_is_refused_with_the_field_and_the_reason(
    admin_client, row, fields, at_fault, reason
):
    errors = save(admin_client, row, **fields).context["form"].errors
    assert list(errors) == [at_fault]
    assert reason in errors[at_fault][0]
    assert not any(overrides(row).values())


def test_a_new_policy_needs_a_name_of_its_own(admin_client, row):
    for name, reason in ((" ", "required"), ("vendor", "already exists")):
        (error,) = admin_client.post(url("retrypolicy_add"), {"name": name}).context["form"].errors["name"]
        assert reason in error


def test_reverting_a_change_leaves_later_ones_and_is_refused_if_they_would_clash(admin_client, row):
    save(admin_client, row, max_delay="2h")
    save(admin_client, row, max_delay="2h", max_attempts="3")
    save(admin_client, row, max_delay="2h", max_attempts="3", delay="1h")
    _, attempts, cap = row.changes.all()
    assert "cannot be reverted" in text(
        admin_client.post(url("retrypolicy_revert", row.pk, cap.pk), follow=True)
    )
    admin_client.post(url("retrypolicy_revert", row.pk, attempts.pk))
    row.refresh_from_db()
    assert (row.max_attempts, row.delay, row.max_delay) == (None, timedelta(hours=1), timedelta(hours=2))


def test_overrides_that_a_deploy_has_left_impossible_are_pointed_out(admin_client, row):
    RetryPolicy.objects.filter(pk=row.pk).update(max_delay=timedelta(seconds=1))
    for address in (url("retrypolicy_changelist"), url("retrypolicy_change", row.pk)):
        assert "is longer than max_delay" in text(admin_client.get(address))


def test_the_schedule_has_both_edges_of_the_jitter_and_stops_at_the_cap():
    plan = schedule(DEFAULTS.override(max_attempts=4, delay=10, max_delay=30))
    assert [tuple(row) for row in plan.waits] == [(2, 5, 10, 5, 10), (3, 10, 20, 15, 30), (4, 15, 30, 30, 60)]
    assert (plan.slowest.attempts, plan.slowest.elapsed, plan.slowest.death.reason) == (4, 60, "exhausted")


def test_the_preview_knows_that_a_deadline_ends_an_unlucky_job_sooner(admin_client, row):
    typed = {"backoff": "fixed", "delay": "10", "deadline": "22s"}
    shown = text(admin_client.get(url("retrypolicy_preview_one", row.pk, **typed)))
    assert "after 3 to 5 attempts" in shown
    assert "The deadline cuts it short." in shown


def test_the_schedule_of_endless_attempts_is_bounded():
    plan = schedule(DEFAULTS.override(max_attempts=2**31 - 1))
    assert (len(plan.waits), plan.fastest.attempts, plan.fastest.death) == (SHOWN, FOLLOWED, None)
