"""A visitor's tour of the demo with its defaults, in a real browser. The tests share one run, in order."""

import re
import signal

import httpx
import pytest
from playwright.sync_api import expect

from tests.demo.running import Demo
from tests.support.stack import eventually

PATIENCE = 60


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Demo(tmp_path_factory.mktemp("demo")) as running:
        yield running


@pytest.fixture
def shop(demo, page):
    demo.log_in(page)
    return page


def shows(locator, text):
    expect(locator).to_contain_text(text, timeout=PATIENCE * 1000)


def test_retries_appear_and_a_purchase_is_tried_at_once(shop):
    shows(shop.locator("#orders"), "HTTP 503 is transient")
    shop.get_by_role("button", name="Lamp").click()
    shows(shop.locator(".messagelist"), "Nothing was ordered. The ERP knows no SKU LMAP-2.")
    shop.get_by_role("button", name="Mug").click()
    shows(shop.locator(".messagelist"), re.compile(r"The ERP (took|could not take) order-\d+"))


def test_the_overview_shows_the_noisy_merchants_backlog(shop):
    shop.locator(".tour").get_by_role("link", name="overview").click()
    shows(shop.locator("#limits"), "tenant_concurrency = 1")
    shows(shop.locator("#backlogs tbody tr").first, "cogs")


def test_a_visitor_fixes_what_a_letter_asks_for_and_replays_it_to_resolved(demo, shop):
    shows(shop.locator("#letters"), re.compile(r"^[1-9]"))
    shop.locator(".tour").get_by_role("link", name="dead letters").click()
    shop.get_by_role("link", name="resilient_demo.tasks.send_order").first.click()
    shows(shop.locator("#letter"), "Did you mean LAMP-2? To fix it, open Shop > Products > Lamp")
    letter = shop.url

    shop.goto(demo.url)
    shop.locator(".tour").get_by_role("link", name="products").click()
    shop.get_by_role("link", name="Lamp").click()
    shop.get_by_label("SKU").fill(" lamp-2 ")
    shop.get_by_role("button", name="Save", exact=True).click()
    shows(shop.locator(".messagelist"), "was changed successfully")

    shop.goto(letter)
    shop.get_by_role("button", name="Replay", exact=True).click()
    shop.locator(".messagelist").wait_for()
    eventually(lambda: shop.goto(letter) and shop.inner_text("#status").lower() == "resolved", PATIENCE)


def test_the_outage_switch_opens_and_closes_the_breaker_at_the_cost_of_no_letter(shop):
    letters = shop.inner_text("#letters")
    shop.get_by_role("button", name="Switch the ERP off").click()
    shows(shop.locator("#breaker"), re.compile(r"ERP is down\.\s+The breaker is open,\s+with [1-9]"))
    shop.get_by_role("button", name="Mug").click()
    shows(shop.locator(".messagelist"), "it goes on in the background")
    shop.get_by_role("button", name="Switch the ERP on").click()
    shows(shop.locator("#breaker"), re.compile(r"ERP is up\.\s+The breaker is closed,\s+with 0 jobs"))
    assert shop.inner_text("#letters") == letters


def test_a_large_order_ships_if_a_visitor_approves_it_and_is_refunded_if_not(demo, shop):
    for button, last_step in (("Approve", "ship"), ("Refuse", "refund")):
        eventually(lambda: shop.goto(demo.url) and shop.locator("#approvals a").count(), PATIENCE)
        first = shop.locator("#approvals p").first
        job = first.get_by_role("link").get_attribute("href")
        first.get_by_role("button", name=button).click()
        shows(shop.locator(".messagelist"), "The order will")
        shop.goto(demo.url + job)
        shows(shop.locator("#steps"), last_step)
        shows(shop.locator("#signals"), "demo")
    assert "ship" not in shop.inner_text("#steps")


def test_the_switch_is_only_for_a_visitor_who_has_logged_in(demo):
    assert demo.password
    assert httpx.post(f"{demo.url}/erp/off/", trust_env=False).status_code == 403
    assert httpx.get(demo.url, trust_env=False).headers["Location"].startswith("/admin/login/")


def test_the_switch_takes_the_permission_to_pause_jobs(demo, shop):
    shop.goto(f"{demo.url}/admin/auth/user/add/")
    for field, value in (("username", "sam"), ("password1", "only-looks-7"), ("password2", "only-looks-7")):
        shop.fill(f"#id_{field}", value)
    shop.get_by_role("button", name="Save and continue editing").click()
    shop.get_by_label("Staff status").check()
    shop.get_by_role("button", name="Save", exact=True).click()
    shop.get_by_role("button", name="Log out").click()
    demo.log_in(shop, "sam", "only-looks-7")

    expect(shop.get_by_role("button", name="Switch the ERP")).to_have_count(0)
    token = {"csrfmiddlewaretoken": shop.locator("[name=csrfmiddlewaretoken]").first.input_value()}
    assert shop.request.post(f"{demo.url}/erp/off/", form=token).status == 403


def test_the_page_outlives_a_failed_poll(demo, shop):
    shop.route(f"{demo.url}/", lambda route: route.abort())
    expect(shop.locator("#stale")).to_be_visible(timeout=PATIENCE * 1000)
    before = shop.inner_text("#orders")
    shop.unroute(f"{demo.url}/")
    eventually(lambda: shop.inner_text("#orders") != before)
    expect(shop.locator("#stale")).to_be_hidden()


def test_flower_shows_the_shops_jobs(demo, page):
    assert demo.password
    page.goto(f"{demo.flower_url}/tasks")
    shows(page.locator("#tasks-table"), "resilient_demo.tasks.")


def test_ctrl_c_leaves_no_process_and_no_file(demo):
    assert demo.password
    assert demo.stop(signal.SIGINT) == (0, [])
    assert demo.output.endswith("Ctrl-C stops everything.\nStopping ...\n")
