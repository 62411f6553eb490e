"""Seeing a workflow, signalling it and cancelling it, in the admin and from the command line."""

import io
import json

import pytest
from django.core.management import CommandError, call_command

from celery_resilient import step
from django_celery_resilient.models import Action, Job, Signal
from tests.admin.support import confirm, links, text, url
from tests.workflows.tasks import DAY, order, ran, slow


def command(*arguments):
    printed = io.StringIO()
    call_command("resilient", *map(str, arguments), stdout=printed)
    return printed.getvalue()


@pytest.fixture
def waiting(resilient):
    result = order.delay([1])
    resilient.advance()
    return result, resilient.job().row


@pytest.fixture
def family(resilient, start):
    start(
        lambda: step.map("<b>all", [slow.s(str(n), 10 if n < 2 else DAY) for n in range(14)], concurrency=3)
    )
    resilient.advance(20)
    return resilient.job()


def test_the_page_says_what_a_job_waits_for_and_until_when_and_offers_the_signal(admin_client, waiting):
    page = admin_client.get(url("job_change", waiting[1].pk))
    assert "Held Signal · at most until" in text(page)
    assert (url("job_signal", waiting[1].pk), "Send a signal") in links(page)
    assert admin_client.get(url("job_signal", waiting[1].pk)).context["form"]["name"].value() == "approval"


@pytest.mark.parametrize(
    ("typed", "value"), [(" ann ", "ann"), ("False", False), ('{"by": 7}', {"by": 7}), ("", None)]
)
def test_a_person_sends_a_signal_and_is_audited_without_its_value(
    admin_client, resilient, waiting, typed, value
):
    confirm(admin_client, url("job_signal", waiting[1].pk), name="Approval ", value=typed)
    resilient.advance()
    action = Action.objects.get(verb="signal")
    assert (waiting[0].get()[0], action.actor, action.details) == (value, "admin", {"signal": "Approval"})
    assert "admin approval" in text(admin_client.get(url("job_change", waiting[1].pk)))


def test_the_form_refuses_broken_json_and_a_job_that_has_ended(admin_client, resilient, waiting):
    address = url("job_signal", waiting[1].pk)
    assert "looks like JSON" in text(confirm(admin_client, address, name="approval", value='{"by": '))
    resilient.cancel(force=True)
    assert "has ended" in text(confirm(admin_client, address, name="approval"))
    assert not Signal.objects.exists()


def test_the_tree_counts_all_children_and_shows_some_from_any_of_its_jobs(admin_client, family):
    last = family.children("<b>all")[-1].row
    for job in (family.row, last):
        page = admin_client.get(url("job_change", job.pk))
        assert "Step “<b>all” Waiting: 3 Held: 9 Succeeded: 2 10 of 14 children are shown." in text(page)
        assert "waits for 14 children" in text(page)
        assert b"<b>all" not in page.content
        assert b'max="14" value="2"' in page.content
    assert (url("job_change", last.pk), slow.name) in links(page)


def test_show_prints_the_tree(family):
    assert "  step '<b>all':  3 waiting, 9 held, 2 succeeded\n" in command("show", family.row.pk)
    [detail] = json.loads(command("show", family.row.pk, "--json"))
    assert [node["depth"] for node in detail["workflow"]] == [0, 1, *[2] * 10]


def test_the_command_sends_a_signal_once(resilient, waiting):
    arguments = ("signal", "approval", "--key", "order-7", "--value", "ann", "--signal-id", "7")
    assert "Jobs signalled: 1 (dry run" in command(*arguments, "--dry-run")
    assert ["Jobs signalled: 1" in command(*arguments) for _ in range(2)] == [True, False]
    resilient.advance()
    assert (waiting[0].get()[0], Action.objects.filter(verb="signal").count()) == ("ann", 1)
    with pytest.raises(CommandError, match="No unfinished job"):
        command("signal", "approval", waiting[1].pk)


@pytest.mark.parametrize(
    ("cancel", "after"),
    [
        (lambda client: command("cancel", "--all"), ["refund"]),
        (lambda client: command("cancel", "--all", "--force"), []),
        (lambda client: [command("cancel", "--all"), command("cancel", "--all", "--force")], []),
        (lambda client: command("purge", "--force"), []),
        (lambda client: confirm(client, url("job_cancel", ids=Job.objects.get().pk)), ["refund"]),
        (lambda client: confirm(client, url("job_cancel", ids=Job.objects.get().pk), force="on"), []),
    ],
)
def test_cancelling_compensates_unless_it_is_by_force(admin_client, resilient, waiting, cancel, after):
    cancel(admin_client)
    resilient.advance()
    assert (ran, resilient.job().state) == (["charge", *after], "cancelled")
