"""Incidents played through as the person on call would: in a real browser, beside a real worker."""

import re
import socket
from urllib.request import ProxyHandler, build_opener

import pytest
from celery import chain, chord
from django.conf import settings
from django.contrib.auth.models import User
from playwright.sync_api import expect

from django_celery_resilient.models import Action, DeadLetter, Job
from tests.project.journal import note, read
from tests.support.stack import eventually
from tests.worker import incident_tasks as tasks

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def site(open_shared_stack):
    """The address of the admin of a running project."""
    web = {
        "ALLOWED_HOSTS": ["127.0.0.1"],
        "ROOT_URLCONF": "tests.worker.incident_site",
        "MIDDLEWARE": [*settings.MIDDLEWARE, "tests.worker.incident_site.strict_policy"],
        "CELERY_RESILIENT_FLOWER_URL": "https://flower.example/",
    }
    stack = open_shared_stack(tasks, backend="django-db", django=web)
    User.objects.create_superuser("olga", password="on-call")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    # A project imports its Celery app before anything else, in its web processes too.
    with_celery = stack.environment_with(INSTALLED_APPS=["tests.project.app", *settings.INSTALLED_APPS])
    stack.start("-m", "django", "runserver", "--noreload", "--insecure", address, env=with_celery)
    stack.start_worker()
    eventually(lambda: build_opener(ProxyHandler({})).open(f"http://{address}/admin/login/").read())
    return f"http://{address}/admin/"


@pytest.fixture
def page(page, site):
    """Logged in. The test fails if a script breaks or the content security policy blocks anything."""
    complaints = []
    page.on("pageerror", complaints.append)
    page.on("console", lambda said: "Content Security Policy" in said.text and complaints.append(said.text))
    page.goto(site)
    page.get_by_label("Username").fill("olga")
    page.get_by_label("Password").fill("on-call")
    page.get_by_role("button", name="Log in").click()
    yield page
    assert complaints == []


def go(page, section):
    page.locator(".app-django_celery_resilient.module").get_by_role("link", name=section, exact=True).click()


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def follow(scope, name):
    scope.get_by_role("link", name=name, exact=True).click()


def row(page, table, text):
    return page.locator(f"#{table} tbody tr", has_text=text)


def find(page, text):
    go(page, "Overview")
    page.get_by_label("Key or task id").fill(text)
    press(page, "Find a job")


def await_jobs(count, **lookups):
    eventually(lambda: Job.objects.filter(**lookups).count() == count)


def test_a_vendor_is_down_and_jobs_wait(page):
    for order_id in range(20):
        tasks.send_order.delay(order_id)
    await_jobs(20, policy="erp", state="waiting")
    for order_id in range(8):
        tasks.book_parcel.delay(order_id)
    await_jobs(8, policy="carrier", state="held")

    go(page, "Overview")
    expect(row(page, "policies", "carrier")).to_contain_text("Breaker: open")
    expect(row(page, "breakers", "carrier")).to_contain_text(re.compile(r"8\s+in (9|10) min"))
    expect(row(page, "breakers", "carrier")).to_contain_text("carrier.example refused the connection")
    expect(page.locator("#workers")).to_contain_text("@test")
    expect(page.locator("svg rect.rs-is-retried").first).to_be_visible()

    follow(row(page, "policies", "erp"), "Pause")
    page.get_by_label("Until").fill("2 Hours")
    page.get_by_label("Note").fill("Vendor ticket 4411")
    press(page, "Pause jobs")
    expect(row(page, "pauses", "policy erp")).to_contain_text("Vendor ticket 4411")

    go(page, "Overview")
    follow(row(page, "policies", "erp"), "Error: 20")
    expect(page.locator("#total")).to_have_text("20 jobs")
    for box in page.locator("input[type=checkbox][name=ids]").all()[:2]:
        box.check()
    press(page, "Cancel")
    press(page, "Cancel 2 jobs")
    await_jobs(2, policy="erp", state="cancelled")

    page.get_by_label("Policy").select_option("erp")
    follow(page, "Postpone all matching")
    page.get_by_label("Not before").fill("1d")
    press(page, "Postpone 18 jobs")
    expect(row(page, "result_list", "Waiting").first).to_contain_text(re.compile("due in (23 h|1 d)"))

    follow(page, "Run all matching now")
    press(page, "Run 18 jobs now")
    go(page, "Pauses")
    expect(row(page, "pauses", "policy erp").get_by_role("link")).to_have_text("18")

    note("erp is back")
    note("carrier is back")
    press(page, "Resume")
    go(page, "Breakers")
    press(page, "Reset")
    await_jobs(18, policy="erp", state="succeeded")
    await_jobs(8, policy="carrier", state="succeeded")
    done = set(Action.objects.filter(actor="olga").values_list("verb", flat=True))
    assert done >= {"pause", "cancel", "postpone", "run_now", "resume", "reset"}


def test_a_policy_is_previewed_as_typed_governs_the_running_worker_and_is_reverted(page):
    def runs_before_dying(name):
        await_jobs(1, task_id=tasks.send_receipt.delay(name).id, state="dead")
        return len(read(name))

    assert runs_before_dying("before") == 2
    go(page, "Retry policies")
    follow(page, "mail")
    expect(page.locator("#tasks")).to_contain_text("shop.send_receipt")

    page.get_by_label("Delay", exact=True).fill("1h 30m")
    expect(page.locator(".rs-preview")).to_contain_text("is longer than max_delay")
    press(page, "Save")
    expect(page.locator(".errors", has=page.locator("#id_delay"))).to_contain_text("raise max_delay")

    page.get_by_label("Delay", exact=True).fill("10s")
    page.get_by_label("Max attempts").fill("4")
    expect(page.locator("#verdict")).to_contain_text(
        "after 4 attempts. By then it has waited 35 s \N{EN DASH} 1 min 10 s"
    )
    page.get_by_label("Delay", exact=True).fill("")
    press(page, "Save")
    expect(page.locator("#history")).to_contain_text(re.compile(r"olga\s+Max attempts: as in the code → 4"))
    names = (f"after {number}" for number in range(1000))
    eventually(lambda: runs_before_dying(next(names)) == 4)

    press(page, "Revert")
    expect(page.get_by_label("Max attempts")).to_have_value("")
    eventually(lambda: runs_before_dying(next(names)) == 2)


def test_a_bad_deploy_killed_jobs_of_six_tasks(page):
    for task in tasks.DEPLOYED:
        for order_id in range(100, 110):
            task.delay(order_id)
    await_jobs(60, policy="default", state="dead", key__startswith="order-10")

    go(page, "Overview")
    row(page, "policies", "default").locator("a.rs-is-dead").click()
    page.get_by_label("From").fill("1h ago")
    press(page, "Search")
    expect(row(page, "result_list", "price_of_")).to_have_count(6)
    expect(row(page, "result_list", "shop.invoice").locator("th").first).to_have_text("10")
    groups = page.url

    follow(page, "Replay all matching")
    press(page, "Replay 60 dead letters")
    expect(page.locator("#status")).to_have_text("Stopped itself")
    assert Job.objects.filter(key__startswith="order-10", replays=0).count() >= 50
    eventually(lambda: not DeadLetter.objects.filter(status="replaying").exists())

    note("deploy is fixed")
    page.goto(groups)
    follow(page, "Replay all matching")
    page.get_by_label("Jobs per second").fill("1")
    press(page, "Replay 60 dead letters")
    expect(page.locator("#status")).to_have_text("Running")
    press(page, "Stop")
    expect(page.locator("#status")).to_have_text("Stopped")

    page.goto(groups)
    follow(page, "Replay all matching")
    page.get_by_role("button", name=re.compile(r"Replay \d+ dead letters")).click()
    expect(page.locator("#status")).to_have_text("Done")
    expect(page.get_by_role("progressbar")).to_have_attribute("value", "100")
    await_jobs(60, key__startswith="order-10", letter__status="resolved")
    assert len(read("recovered")) == 60


def test_support_asks_what_happened_to_an_order(page):
    chain(tasks.check_stock.s(81234), tasks.fulfil.s(card_token="tok_visa_4242")).delay()
    await_jobs(1, key="order-81234", state="dead")

    find(page, "81235")
    expect(page.locator("#content")).to_contain_text("It is still in the broker")
    find(page, " Order 81234 ")
    expect(row(page, "result_list", "shop.check_stock")).to_contain_text("Succeeded")
    follow(page, "shop.fulfil")

    events = ["Entered", "“reserve” finished", "Attempt 1: Error", "“charge” finished", "KeyError", "Dead"]
    expect(page.locator("#timeline > li")).to_contain_text(events)
    expect(page.locator("#arguments")).to_contain_text("order_id=81234")
    expect(page.locator("#timeline")).to_contain_text("attempt 1 of 2")
    expect(page.locator("#result_list")).to_contain_text("shop.check_stock")
    task_id = Job.objects.get(task_name="shop.fulfil").task_id
    expect(page.get_by_role("link", name="Flower")).to_have_attribute(
        "href", f"https://flower.example/task/{task_id}"
    )
    assert not re.search("tok_visa_4242|rcpt_5521", page.content())
    follow(page, "Task result")
    expect(page.locator("#content")).to_contain_text(task_id)
    page.go_back()
    follow(page, "Show true values")
    expect(page.locator("#arguments")).to_contain_text("tok_visa_4242")
    expect(page.locator("#steps")).to_contain_text("rcpt_5521")

    def replay_and_count_runs(status):
        replays = Job.objects.get(task_id=task_id).replays
        press(page, "Replay")
        await_jobs(1, task_id=task_id, replays=replays + 1, letter__status=status.lower())
        expect(page.locator("#status")).to_have_text(status)
        return len(read("reserve 81234")), len(read("charge 81234"))

    assert replay_and_count_runs("Open") == (1, 2)
    page.get_by_label("Step", exact=True).select_option("charge")
    assert replay_and_count_runs("Open") == (1, 3)
    note("label 81234 is fixed")
    page.get_by_label("Start over").check()
    assert replay_and_count_runs("Resolved") == (2, 4)
    expect(page.locator("#timeline > li")).to_contain_text(
        ["Viewed the payload · olga", "Replayed · olga", "Succeeded"]
    )


def test_each_job_of_a_chord_links_to_the_others(page):
    chord([tasks.check_stock.s(501), tasks.check_stock.s(502)])(tasks.check_stock.si(503))
    await_jobs(1, key="order-503", state="succeeded")
    for key in ("order-501", "order-502", "order-503"):
        find(page, key)
        follow(page, "shop.check_stock")
        expect(row(page, "result_list", "order-50")).to_have_count(3)
    follow(page, "All jobs of the group or chord")
    expect(page.locator("#total")).to_have_text("3 jobs")  # Celery gives the body the group's id too.


def test_a_click_replays_a_key_error_to_resolved(page):
    await_jobs(1, task_id=tasks.look_up_price.delay("sku-7").id, state="dead")
    note("price is listed")
    go(page, "Dead letters")
    expect(row(page, "result_list", "shop.look_up_price")).to_contain_text("Unknown error")
    follow(page, "shop.look_up_price")
    expect(page.locator("#traceback")).to_contain_text("KeyError: 'sku-7'")
    press(page, "Replay")
    expect(page.locator("#status")).to_have_text("Resolved")


def test_edited_arguments_are_checked_and_then_reach_the_worker(page):
    result = tasks.ship.delay("nl ", api_key="sk_live_77")
    await_jobs(1, task_id=result.id, state="dead")
    find(page, result.id.upper())
    follow(page, "shop.ship")
    follow(page, "Edit arguments")
    page.get_by_label("Positional arguments").fill("[]")
    press(page, "Save and replay")
    expect(page.get_by_role("alert")).to_contain_text("missing a required argument: 'country'")
    page.get_by_label("Positional arguments").fill('["NL"]')
    press(page, "Save and replay")
    expect(page.locator("#status")).to_have_text("Resolved")
    assert [(each.to, each.api_key) for each in read("shipped")] == [("Netherlands", "sk_live_77")]
