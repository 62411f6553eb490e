"""What only a real browser shows: double clicks, typing, layout and live updates."""

import pytest
from django.conf import settings
from playwright.sync_api import expect

from django_celery_resilient.models import Circuit, Pause, ReplayBatch, RetryPolicy
from django_celery_resilient.operations import batches, gates
from tests.admin.support import make_letter, make_letters, url

pytestmark = pytest.mark.django_db(transaction=True)

PHONE = {"width": 375, "height": 700}
PATIENCE = {"timeout": 20_000}
TRACEBACK = f"""Traceback (most recent call last):
  File "/srv/shop/tasks.py", line 12, in send_order
    step.run("price", lambda: price({"a_very_long_name, " * 20}))
  File "/venv/lib/python3.12/site-packages/celery_resilient/steps/engine.py", line 60, in call
    done = self._try(function, own)
           ^^^^^^^^^^^^^^^^^^^^^^^^
  File "/srv/shop/prices.py", line 3, in price
    return PRICES[sku]
KeyError: 'sku-7'
"""


@pytest.fixture
def visit(admin_client, live_server, page):
    cookie = admin_client.cookies[settings.SESSION_COOKIE_NAME]
    page.context.add_cookies([{"name": cookie.key, "value": cookie.value, "url": live_server.url}])
    yield lambda *args, **query: page.goto(live_server.url + url(*args, **query))
    page.goto("about:blank")


def click_twice(page, name):
    """The second click comes once the server has the first, and before the browser has its answer."""
    held = []

    def lose_the_first_answer(route):
        if route.request.method == "POST" and not held:
            held.append(route.fetch(max_redirects=0))
            route.fulfill(status=204)
        else:
            route.continue_()

    page.route("**/admin/**", lose_the_first_answer)
    with page.expect_response(lambda response: response.status == 204):
        page.get_by_role("button", name=name).click()
    page.get_by_role("button", name=name).click()


def test_a_double_click_starts_one_batch(page, visit):
    make_letters(3)
    visit("deadletter_replay")
    click_twice(page, "Replay 3 dead letters")
    expect(page.locator("#status")).to_have_text("Trying a few first")
    assert ReplayBatch.objects.count() == 1


def test_a_double_click_makes_one_pause_and_one_message(page, visit):
    visit("pause_add")
    click_twice(page, "Pause jobs")
    expect(page.locator(".messagelist li")).to_have_text(["Paused all jobs."])
    assert Pause.objects.count() == 1


def test_numbers_reach_the_server_as_they_were_typed(page, visit):
    row = RetryPolicy.objects.create(name="vendor", max_attempts=7)
    visit("retrypolicy_change", row.pk)
    page.get_by_label("Multiplier").press_sequentially("1,5")
    for typed in ("50-", "ten", "50"):
        page.get_by_label("Max attempts").clear()
        page.get_by_label("Max attempts").press_sequentially(typed)
        page.get_by_role("button", name="Save").click()
        expect(page.locator("main")).to_contain_text(
            "Saved" if typed == "50" else f"“{typed}” cannot be read"
        )
    assert RetryPolicy.objects.values_list("max_attempts", "multiplier").get() == (50, 1.5)


def test_the_search_box_finds_a_resolved_letter(page, visit):
    make_letter(key="order-7", status="resolved")
    visit("deadletter_changelist")
    page.get_by_label("Key or task id").fill("order-7")
    page.get_by_role("button", name="Search").click()
    expect(page.locator("#total")).to_have_text("1 dead letter")


def test_a_letter_has_its_actions_first_and_then_the_projects_own_frames(page, visit):
    visit("deadletter_change", make_letter(traceback=TRACEBACK).pk)
    frames = page.locator("#traceback pre").first
    assert page.get_by_role("button", name="Replay").bounding_box()["y"] < frames.bounding_box()["y"]
    assert frames.evaluate("pre => pre.scrollWidth <= pre.clientWidth")
    assert ["shop/tasks.py" in (shown := frames.inner_text()), "prices.py" in shown] == [True, True]
    assert "engine.py" not in shown
    page.locator("#traceback").get_by_text("With the libraries' frames").click()
    expect(page.locator("#traceback pre").last).to_contain_text("engine.py", use_inner_text=True)


@pytest.mark.parametrize("view", ["", "groups"])
def test_on_a_phone_a_letters_error_has_the_width_of_the_page(page, visit, view):
    make_letters(2, error_message="The ERP knows no SKU LMAP-2")
    page.set_viewport_size(PHONE)
    visit("deadletter_changelist", view=view)
    box = page.locator("#result_list .rs-clip").first.bounding_box()
    assert box["width"] > 280
    assert box["x"] + box["width"] <= PHONE["width"]


def test_live_updates_keep_focus_typing_and_scrolling(page, visit):
    Circuit.objects.create(id="b", policy="carrier", state="open")
    page.set_viewport_size(PHONE)
    visit("circuit_changelist")
    page.get_by_label("Partition").fill("half typed")
    link, table = page.locator("#breakers a").first, page.locator(".rs-scroll")
    page.keyboard.press("Tab")
    link.focus()
    address = link.get_attribute("href")
    table.evaluate("box => { box.scrollLeft = 100 }")
    Circuit.objects.create(id="a", policy="erp", state="closed")
    expect(page.locator("#breakers")).to_contain_text("erp", **PATIENCE)
    assert page.evaluate("document.activeElement.getAttribute('href')") == address
    assert table.evaluate("box => box.scrollLeft") == 100
    expect(page.get_by_label("Partition")).to_have_value("half typed")


def test_focus_never_passes_to_the_button_of_another_row(page, visit):
    first, _ = gates.pause(policy="erp"), gates.pause(policy="mail")
    visit("pause_changelist")
    page.get_by_role("button", name="Resume").first.focus()
    gates.resume(Pause.objects.filter(pk=first.pk))
    expect(page.locator("#pauses")).not_to_contain_text("erp", **PATIENCE)
    assert page.evaluate("document.activeElement.tagName") == "BODY"


def test_a_page_says_when_it_cannot_be_updated_and_recovers(page, visit):
    make_letter()
    batch = batches.start({})
    visit("replaybatch_change", batch.pk)
    page.route("**/change/", lambda route: route.abort())
    notice = page.locator(".rs-stale").evaluate("box => getComputedStyle(box, '::before').content")
    assert "may be out of date" in notice
    batches.stop(batch)
    page.unroute("**/change/")
    expect(page.locator("#status")).to_have_text("Stopped", **PATIENCE)
    expect(page.locator(".rs-stale")).to_have_count(0)
    page.get_by_role("button", name="Continue").click()
    expect(page.locator("#status")).to_have_text("Running")
