"""Pages say what a person needs, and lead nowhere that is forbidden."""

import re

import pytest
from django_celery_results.models import TaskResult

from django_celery_resilient.models import Action, Circuit
from django_celery_resilient.operations import gates
from tests.admin.support import links, make_attempt, make_job, text, url
from tests.admin.test_safety import ALL, PAYLOAD, TUNE, VIEW, pages

pytestmark = pytest.mark.django_db


def test_the_overview_names_the_error_that_opened_a_breaker(admin_client):
    earlier, latest = make_job(), make_job()
    make_attempt(latest, error_type="requests.ConnectTimeout", error_message="erp.example is silent")
    make_attempt(earlier, error_type="KeyError")
    Circuit.objects.create(id="c", policy="erp", state="open", failures={earlier.pk.hex: 1, latest.pk.hex: 2})
    Circuit.objects.create(id="d", policy="carrier", state="open", failures={latest.pk.hex: 2})
    found = links(admin_client.get(url("overview_changelist")))
    assert found.count((url("job_change", latest.pk), "ConnectTimeout erp.example is silent")) == 2


def test_the_overview_says_when_a_table_is_cut_short(admin_client):
    for number in range(12):
        Circuit.objects.create(id=str(number), policy="erp", partition=str(number), state="open")
        gates.pause(partition=str(number))
        shown = text(admin_client.get(url("overview_changelist")))
        assert shown.count(f"Only the first 10 of {number + 1} are shown") == (2 if number >= 10 else 0)


def test_actions_are_filtered_by_person(admin_client):
    for actor in ("ann", "ann (command line)", "joanna"):
        Action.objects.create(verb="pause", actor=actor)
    found = admin_client.get(url("action_changelist", by=" Ann ")).context["actions"]
    assert [action.actor for action in found] == ["ann (command line)", "ann"]


@pytest.mark.parametrize(
    "viewing",
    [
        VIEW,
        TUNE,
        "view_job",
        "view_circuit",
        "view_pause",
        "view_replaybatch",
        "view_action",
        "view_retrypolicy",
    ],
)
@pytest.mark.parametrize("acting", [set(), ALL - {VIEW, TUNE, PAYLOAD}], ids=["only looks", "also acts"])
def test_no_link_or_button_leads_to_a_403(as_staff, world, viewing, acting):
    TaskResult.objects.create(task_id=world.job.task_id)
    client = as_staff(viewing, *acting)
    html = "".join(page.content.decode() for page in pages(client, world) if page.status_code == 200)
    addresses = set(re.findall(r'<a [^>]*href="(/admin/django_celery[^"?]*)', html))
    buttons = set(re.findall(r'method="post" action="(/admin/django_celery[^"?]*)', html))
    assert addresses
    assert [each for each in addresses if client.get(each).status_code == 403] == []
    assert [each for each in buttons if client.post(each, follow=True).status_code == 403] == []
