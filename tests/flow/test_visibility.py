"""What an operator sees of limits, backlogs and blocked lines."""

import io
import json
import re

import pytest
from django.core.management import CommandError, call_command
from django.urls import reverse
from django.utils.html import strip_tags

from celery_resilient import PermanentError
from django_celery_resilient import health, times
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.mail import alerts, messages
from django_celery_resilient.models import DeadLetter, RetryPolicy
from django_celery_resilient.operations import letters
from django_celery_resilient.queries import startable
from tests.flow.tasks import HOOKS, call, deliver, errors, export, limit, notify

pytestmark = pytest.mark.django_db

MARKUP = "<img src=x>"


def url(page, *args):
    return reverse(f"admin:django_celery_resilient_{page}", args=args)


def part(response, pattern):
    return re.search(pattern, response.content.decode(), re.DOTALL)[0]


def words(html):
    return " ".join(strip_tags(html.replace("><", "> <")).split())


def command(*arguments):
    call_command("resilient", *arguments, "--json", stdout=(output := io.StringIO()))
    return json.loads(output.getvalue())


def failing():
    return {each.check for each in health.examine(health.Limits()) if not each.ok} - {
        "heartbeats",
        "unclaimed",
    }  # The kit has no live worker.


def mails():
    with session() as db:
        return [messages.single(alert) for alert in alerts.since(db, times.now(-60))]


@pytest.mark.parametrize(
    ("field", "value"),
    [("max_concurrency", 1), ("tenant_concurrency", 1), ("max_rate", "1/h"), ("tenant_rate", "1/d")],
)
def test_a_jobs_page_names_the_limit_that_it_waits_for_and_it_is_not_overdue(
    resilient, admin_client, field, value
):
    limit(**{field: value})
    notify.delay("shop", "first")
    resilient._fleet.skip(1)
    job = resilient.job(notify.delay("shop", "second")).row
    assert b'id="blocker"' not in admin_client.get(url("job_change", job.pk)).content
    with resilient.keep_running():
        resilient.advance(600)
        blocker = part(admin_client.get(url("job_change", job.pk)), 'id="blocker".*?</span>')
        assert f"{field} = {value}." in blocker
        assert url("retrypolicy_change", RetryPolicy.objects.get(name=HOOKS.name).pk) in blocker
        assert f"{field} = {value}." in command("show", job.task_id)[0]["blocked"]
        assert failing() == set()
        limit(**{field: None})
        assert failing() == {"overdue"}


def backlog():
    [queue] = command("queues")
    return queue["runnable"], queue["blocked"], queue["oldest_seconds"]


@pytest.mark.parametrize(
    ("limits", "at_first", "then"),
    [
        ({"max_concurrency": 3}, (3, 4, 10), (0, 5, 0)),
        ({"max_rate": "3/h"}, (3, 4, 10), (0, 5, 0)),
        ({"tenant_concurrency": 2}, (3, 4, 10), (1, 4, 5)),
        ({"tenant_rate": "2/h"}, (3, 4, 10), (1, 4, 5)),
        ({"release_per_second": 1}, (7, 0, 10), (1, 0, 5)),
    ],
)
def test_an_autoscaler_is_told_only_of_the_jobs_that_a_limit_has_room_for(resilient, limits, at_first, then):
    limit(**limits)
    for task in (notify, export) * 3:
        task.delay("noisy", "job")
    notify.delay("quiet", "job")
    resilient._fleet.skip(10)
    assert backlog() == pytest.approx(at_first, abs=0.01)
    with resilient.keep_running():
        resilient.advance(0)
        notify.delay("late", "job")
        resilient._fleet.skip(5)
        assert backlog() == pytest.approx(then, abs=0.01)


def test_an_autoscaler_is_told_only_of_the_jobs_that_have_their_turn(resilient):
    errors.update(dies=[PermanentError()], retries=[ConnectionError()])
    for name in ("dies", "retries"):
        deliver.delay(name, name), deliver.delay(name, "behind")
    resilient.advance(1)
    resilient.letter()
    assert backlog() == (0, 2, 0)
    for endpoint in "aab":
        deliver.delay(endpoint, "new")
    resilient._fleet.skip(2)
    assert backlog() == pytest.approx((2, 3, 2), abs=0.01)
    resilient._fleet.skip(10)
    assert backlog()[:2] == (3, 3)
    limit(after_dead_letter="continue")
    assert backlog()[:2] == (4, 2)
    limit(tenant_concurrency=1)
    assert backlog()[:2] == (1, 5)


def test_the_runnable_jobs_of_very_many_lines_are_estimated_from_some(resilient, monkeypatch):
    monkeypatch.setattr(startable, "_MOST_LINES", 4)
    for number in range(20):
        deliver.delay(str(number % 10), "job")
    assert backlog()[:2] == (10, 10)


def test_the_overview_shows_each_limits_use_and_the_largest_backlogs(resilient, admin_client):
    limit(max_concurrency=10, tenant_concurrency=2, max_rate="100/h", tenant_rate="5/m")
    for shop in [MARKUP] * 7 + ["quiet"] * 3:
        notify.delay(shop, "job")
    call.delay("no tenant")
    with resilient.keep_running():
        resilient.advance(1)
        page = admin_client.get(url("overview_changelist"))
    assert re.findall(r"(\w+) = \S+ (\d+ of \d+)", words(part(page, '<table id="limits".*?</table>'))) == [
        ("max_concurrency", "5 of 10"),
        ("tenant_concurrency", "2 of 2"),
        ("max_rate", "5 of 100"),
        ("tenant_rate", "2 of 5"),
    ]
    backlogs = words(part(page, '<table id="backlogs".*?</table>'))
    assert f"&lt;img src=x&gt; {HOOKS.name} 5 2 Its oldest job quiet {HOOKS.name} 1 2" in backlogs


def test_a_blocked_line_shows_on_the_pages_in_health_and_in_the_mail(resilient, admin_client):
    errors["a"] = [PermanentError()]
    dead, behind = (resilient.job(deliver.delay("x", name, shop="acme")).row for name in "ab")
    resilient.advance(1)
    letter = resilient.letter()
    blocker = part(admin_client.get(url("job_change", behind.pk)), 'id="blocker".*?</span>')
    assert "A dead letter blocks its line" in blocker
    assert url("job_change", dead.pk) in blocker
    assert b"It blocks the jobs behind it" in admin_client.get(url("job_change", dead.pk)).content
    assert dead.task_name in part(
        admin_client.get(url("overview_changelist")), 'id="blocked-lines".*?</table>'
    )
    [_, mail] = mails()
    assert (mail.subject, f"?ids={letter.pk}" in mail.body) == (f"Line blocked: {deliver.name} (acme)", True)
    resilient.advance(2 * 86400)
    assert failing() == {"blocked_lines"}
    letters.discard(DeadLetter.objects.all())
    resilient.drain()
    assert failing() == set()


def test_a_line_that_goes_on_raises_no_alarm_of_its_own(resilient):
    limit(after_dead_letter="continue")
    errors.update(a=[PermanentError()], b=[ConnectionError()])
    deliver.delay("x", "a")
    deliver.delay("x", "b")
    resilient.advance(1)
    resilient.letter()
    assert (failing(), len(mails())) == ({"new_letters"}, 1)


def test_limits_are_set_by_command_and_in_the_admin_with_history(resilient, admin_client):
    limit()
    command("policies", HOOKS.name, "--set", "max_rate=1,000 per Day", "--set", "tenant_concurrency=3")
    with pytest.raises(CommandError, match="Did you mean '10/s'"):
        command("policies", HOOKS.name, "--set", "tenant_rate=10")
    shown = command("policies", HOOKS.name)
    assert [change["after"] for change in shown["history"]] == [
        {"tenant_concurrency": 3, "max_rate": "1000/d"}
    ]
    page = url("retrypolicy_change", RetryPolicy.objects.get(name=HOOKS.name).pk)
    form = admin_client.get(page).context["form"]
    typed = {field.name: field.value() for field in form if field.value() is not None}
    assert b"cannot be read as a rate" in admin_client.post(page, typed | {"tenant_rate": "fast"}).content
    admin_client.post(page, typed | {"tenant_rate": " 5 / Min", "after_dead_letter": "continue"})
    shown = command("policies", HOOKS.name)
    assert (shown["tenant_rate"], shown["max_rate"], len(shown["history"])) == ("5/m", "1000/d", 2)
