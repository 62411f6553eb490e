"""Lists are filtered by a secret partition's true value, as well as by its digest."""

import pytest
from celery import shared_task

from celery_resilient import PermanentError, ResilientTask
from celery_resilient.core.text import hidden
from django_celery_resilient.models import DeadLetter, Job
from django_celery_resilient.queries.filters import JobFilters, LetterFilters
from tests.secrets.support import command, page, planted, staff

SECRET = planted(1)


@shared_task(base=ResilientTask, key="order", partition="api_key")
def refused(order, api_key):
    raise PermanentError("refused")


@pytest.fixture(autouse=True)
def letters(resilient):
    resilient.allow_letters()
    refused.delay("order-wanted", SECRET)
    refused.delay("order-other", planted(2))
    resilient.drain()
    assert Job.objects.get(key="order-wanted").partition == hidden(SECRET)


def listed(what, partition):
    return sorted(row["key"] for row in command("list", what, "--partition", partition, "--json"))


@pytest.mark.parametrize("typed", [SECRET, hidden(SECRET)], ids=["true value", "digest"])
@pytest.mark.parametrize(("what", "model"), [("jobs", "job"), ("letters", "deadletter")])
def test_the_command_and_the_admin_find_a_secret_partition(what, model, typed):
    assert listed(what, typed) == ["order-wanted"]
    shown = page(staff(payload=False), f"{model}_changelist", query=f"?partition={typed}")
    assert "order-wanted" in shown
    assert "order-other" not in shown


@pytest.mark.parametrize("what", ["jobs", "letters"])
def test_a_value_that_is_also_stored_in_the_clear_finds_both(what):
    for model in (Job, DeadLetter):
        model.objects.filter(key="order-other").update(partition=SECRET)
    assert listed(what, SECRET) == ["order-other", "order-wanted"]


@pytest.mark.parametrize("kind", [JobFilters, LetterFilters])
def test_a_batch_and_its_audit_record_keep_only_the_digest(kind):
    assert kind({"partition": SECRET}).stored() == {"partition": hidden(SECRET)}
