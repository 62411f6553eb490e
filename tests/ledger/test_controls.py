from datetime import timedelta

import pytest
from django.core.exceptions import ValidationError

from celery_resilient import Breaker, Policy
from celery_resilient.ledger import ledger
from django_celery_resilient.models import RetryPolicy

CODE = Policy("tuned", max_attempts=6, delay=2, timeout=30, breaker=Breaker(failures=7))


def effective(policy=CODE):
    ledger().controls.refresh(ledger().maintenance.agenda().revision)
    return ledger().controls.effective(policy)


def test_a_blank_field_follows_the_code_through_a_deploy():
    RetryPolicy.objects.create(name="tuned", max_attempts=9, breaker_cooldown=5)
    assert effective() == CODE.override(max_attempts=9, breaker=Breaker(failures=7, cooldown=5))
    assert (effective(CODE.override(delay=3)).delay, effective(CODE.override(delay=3)).max_attempts) == (3, 9)


def test_zero_is_a_value_and_not_a_blank():
    RetryPolicy.objects.create(name="tuned", delay=0)
    assert effective().delay == 0


def test_every_way_of_changing_a_row_is_noticed():
    row = RetryPolicy.objects.create(name="tuned")
    assert effective() == CODE
    RetryPolicy.objects.update(delay=timedelta(seconds=8))
    assert effective().delay == 8
    row.delete()
    assert effective() == CODE


def test_a_workers_start_lists_its_policies_and_keeps_the_admins_edits():
    RetryPolicy.objects.create(name="tuned", max_attempts=9)
    elsewhere = CODE.override(name="declared elsewhere")
    ledger().controls.declare({CODE: ["ship"], elsewhere: []})
    assert RetryPolicy.objects.get(name="tuned").max_attempts == 9
    assert RetryPolicy.objects.get(name=elsewhere.name).code_policy() == elsewhere


def test_an_impossible_override_is_refused_with_its_field():
    with pytest.raises(ValidationError) as refused:
        RetryPolicy(name="tuned", breaker_cooldown=9999).full_clean()
    assert list(refused.value.message_dict) == ["breaker_cooldown"]


def test_an_override_that_a_deploy_has_made_impossible_is_logged_and_jobs_go_on(caplog):
    RetryPolicy.objects.create(name="tuned", max_delay=3)
    deployed = CODE.override(delay=60)
    assert effective(deployed) == deployed
    assert "does not fit" in caplog.text
