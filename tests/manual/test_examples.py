"""The manual's examples. Those of the quickstart and of the test kit run in projects of their own."""

import re
from dataclasses import fields
from datetime import timedelta
from unittest import mock

import pytest
import requests
from django.contrib.auth.models import Group, User
from django.http import Http404

import celery_resilient
from celery_resilient.classify import classify, stages
from celery_resilient.core.decision import Reason
from django_celery_resilient import conf
from django_celery_resilient.management.subcommands import SUBCOMMANDS
from django_celery_resilient.models import DeadLetter
from tests.manual.pages import PAGES, ROOT, anchors, example


@pytest.fixture(autouse=True)
def _no_rules_left_behind(monkeypatch):
    monkeypatch.setattr(stages, "_project_rules", [])


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_to_its_page_and_heading(page):
    def leads_somewhere(link):
        path, _, heading = link.partition("#")
        target = page.parent / (path or page.name)
        return target.exists() and (not heading or heading in anchors(target))

    links = re.findall(r"\]\((?!http)([^)]+)", page.read_text())
    assert [link for link in links if not leads_somewhere(link)] == []


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in table] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in celery_resilient.__all__ if f"`{name}" not in reference] == []


def test_every_option_reason_field_and_command_has_its_row():
    options = {*celery_resilient.TrackedTask.__annotations__, *celery_resilient.ResilientTask.__annotations__}
    wanted = {
        "reference": {*options, *Reason},
        "policies": {field.name for field in fields(celery_resilient.Policy)} - {"name"},
        "operating": {*SUBCOMMANDS, *conf.SETTINGS},
    }
    for page, names in wanted.items():
        first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / f"{page}.md").read_text(), re.MULTILINE)
        assert names - set(re.findall(r"`([\w-]+)", " ".join(first_cells))) == set(), page


def test_the_erp_policy_waits_as_its_page_says(resilient):
    send_order = example("policies").send_order
    with mock.patch.object(send_order, "run", side_effect=ConnectionError):
        send_order.delay("acme", 7)
        resilient.drain()
    waits = zip(resilient.job().waits, (2, 4, 8, 16, 32), strict=True)
    assert all(longest / 2 <= wait <= longest for wait, longest in waits)
    assert resilient.letter().reason == "exhausted"


def test_a_task_says_what_follows_its_attempt(resilient):
    sync_stock = example("policies").sync_stock
    locked, unknown, closed = map(sync_stock.delay, ("locked", "unknown", "closed for the night"))
    resilient.advance(1)
    assert 30 <= resilient.job(locked).waits[0] <= 33
    assert resilient.letter(unknown).reason == "permanent"
    assert resilient.job(closed).waits == [3600]


def test_a_charge_sends_one_key_on_every_attempt(resilient):
    with mock.patch("requests.post", side_effect=[requests.ConnectionError(), mock.Mock()]) as post:
        example("idempotency").charge.delay("https://pay.example.com", 500)
        resilient.drain()
    first, second = (call.kwargs["headers"] for call in post.call_args_list)
    assert first == second


def test_an_atomic_step_writes_once_through_a_crash(resilient):
    resilient.crash_after("create")
    example("idempotency").open_team.delay("crew")
    resilient.drain()
    assert Group.objects.count() == 1


def test_the_workflow_passes_its_own_test(resilient):
    example("workflows").test_an_approved_order_ships_through_a_crash(resilient)


def test_the_workflow_refunds_an_order_that_is_withdrawn_after_its_approval(resilient, capsys):
    workflow = example("workflows")
    workflow.fulfil.delay(7, ["a"])
    resilient.advance()
    workflow.approve(7, "ann", "webhook-1")
    workflow.withdraw(7)
    resilient.drain()
    assert (capsys.readouterr().out, resilient.job().state) == ("charged 7\nrefunded 7\n", "cancelled")


def test_a_projects_rule_judges_its_errors():
    errors = example("errors")
    assert [classify(errors.ErpError(code), now=0).verdict.value for code in ("LOCKED", "X")] == [
        "transient",
        "permanent",
    ]


def test_a_report_that_times_out_gets_its_three_attempts(resilient):
    with mock.patch("urllib.request.urlopen", side_effect=TimeoutError):
        example("timeouts").fetch_report.delay("https://reports.example.com")
        resilient.drain()
    assert (resilient.letter().reason, resilient.job().attempts) == ("timeout", 3)


def test_a_projects_own_base_class_is_tracked(resilient, capsys):
    result = example("adopting").send_invoice.apply_async((7,), headers={"tenant": "acme"})
    resilient.drain()
    assert (resilient.job(result).state, capsys.readouterr().out) == ("succeeded", "working for acme\n")


def test_the_team_hears_of_a_letter_which_code_then_discards(resilient, capsys):
    receiver = example("operating", 1).tell_the_team
    try:
        example("policies").sync_stock.delay("unknown")
        resilient.drain()
    finally:
        celery_resilient.signals.job_dead.disconnect(receiver)
    assert "sync_stock died (permanent)" in capsys.readouterr().out
    resilient.allow_letters()
    DeadLetter.objects.update(key="order-81234")
    example("operating", 0)
    assert DeadLetter.objects.get().status == "discarded"


def test_the_metrics_are_closed_without_their_token(rf):
    [route] = example("operating", 2).urlpatterns
    with pytest.raises(Http404):
        route.callback(rf.get("/metrics/resilient"))


def test_the_pages_go_on_a_site_of_ones_own():
    assert example("admin").site.is_registered(DeadLetter)


def test_an_order_that_never_ships_is_refunded(resilient):
    with mock.patch("requests.post") as post:
        post.return_value.json.return_value = {"shipped": False}
        example("steps", 0).fulfil.delay(7)
        resilient.drain()
    actions = [call.args[0].rpartition("/")[2] for call in post.call_args_list]
    assert actions == ["reserve", "charge", *["track"] * 72, "refund"]
    assert resilient.letter().step == "shipped"


def test_webhooks_share_their_shops_slots_and_a_vendor_gets_ten_calls_a_second(resilient):
    page = example("flow-control")
    page.test_a_shop_has_three_slots(resilient)
    with mock.patch("requests.post"), mock.patch("requests.get") as get:
        get.return_value.json.return_value = {}
        for number in range(15):
            page.geocode.delay(number)
        resilient.advance(1)
        assert get.call_count == 10
        resilient.drain()
    assert get.call_count == 15


def test_a_burst_of_edits_is_reindexed_once(resilient):
    results = {example("flow-control").reindex.delay(7, version).id for version in range(3)}
    resilient.drain()
    assert (len(results), resilient.elapsed.seconds) == (1, 10)


def test_a_page_can_ask_how_far_an_export_has_got(resilient):
    page = example("progress")
    page.export.delay("march", ["a", "b"])
    assert page.status("march") == {"state": "queued", "percent": None, "url": None}
    resilient.drain()
    assert page.status("march") == {"state": "succeeded", "percent": 100, "url": "/exports/march.csv"}


def test_a_team_is_opened(resilient):
    result = example("steps", 1).open_team.delay("crew")
    resilient.drain()
    assert result.get() == Group.objects.get(name="crew").pk


def test_every_way_to_start_sends_its_mail(resilient, mailoutbox):
    shop = example("starting", 0)
    shop.sign_up("ann", "ann@example.com")
    assert shop.send_code(User.objects.get()) == "sent"
    shop.announce("News")
    resilient.advance(timedelta(days=31))
    assert {message.subject for message in mailoutbox} == {
        "Welcome",
        "Your code",
        "News",
        "Your trial ends today",
    }


def test_the_letter_of_a_refund_hides_the_account(resilient):
    example("secrets").refund.delay(7, "DE02120300000000202051")
    resilient.drain()
    letter = resilient.letter()
    assert (letter.key, letter.arguments) == ("order-7", "(7, '********') {}")
    assert letter.error_message in (ROOT / "docs" / "secrets.md").read_text()
