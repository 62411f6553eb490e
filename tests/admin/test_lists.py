"""Lists, groups and the overview. On PostgreSQL they read by index prefix, and must match plain SQL."""

import re
from itertools import product

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from celery_resilient.core import clock, states
from django_celery_resilient import times
from django_celery_resilient.models import Circuit, DeadLetter, Job, MinuteStats, RetryPolicy, Worker
from django_celery_resilient.operations import gates
from django_celery_resilient.queries import selection
from django_celery_resilient.queries.amounts import Amount
from django_celery_resilient.queries.filters import JobFilters, LetterFilters
from tests.admin.support import (
    links,
    make_attempt,
    make_job,
    make_letter,
    make_letters,
    make_step,
    new_job,
    text,
    url,
)

pytestmark = pytest.mark.django_db


def fill():
    """Rows under many index prefixes, with many at the same instant."""
    moments = [times.now(-3600 * hours - 5) for hours in range(3)]
    for task, policy, partition, at in product(("a", "b"), ("", "erp"), ("x", "y"), moments):
        labels = {"task_name": task, "policy": policy, "partition": partition, "updated_at": at}
        make_letters(5, died_at=at, reason="timeout" if task == "a" else "crashed", **labels)
        waits = (("waiting", "error", None), ("queued", None, None), ("held", "pause", "pause:1"))
        Job.objects.bulk_create(
            new_job(state=state, waiting_for=why, gate=gate, **labels) for state, why, gate in waits
        )


def walk(client, address):
    """The rows of every page of a list."""
    rows, base = [], address.partition("?")[0]
    while address:
        page = client.get(address)
        rows += page.context["listing"].rows
        address = next((base + href for href, label in links(page) if label == "Older"), None)
    return rows, page.context["total"]


def test_paging_through_any_filter_gives_each_row_once_newest_first(admin_client):
    fill()
    shared = [
        {},
        {"task": "a"},
        {"policy": "(none)", "since": "90m"},
        {"partition": "x", "task": "b"},
        {"queue": "no"},
    ]
    cases = [(LetterFilters, data) for data in (*shared, {"reason": "timeout,crashed"})]
    cases += [
        (JobFilters, data) for data in (*shared, {"waiting_for": "error"}, {"gate": "pause:1", "task": "a"})
    ]
    Job.objects.filter(task_name="a").update(
        root_id=make_job(task_id="first", updated_at=times.now(-99)).task_id
    )
    for kind, data in (*cases, (JobFilters, {"root": "first"})):
        expected = list(kind(data).apply().order_by(f"-{kind.time_field}", "-pk"))
        found = walk(admin_client, url(f"{kind.model._meta.model_name}_changelist", **data))
        assert found == (expected, Amount(len(expected))), data


def test_letters_are_grouped_by_task_error_and_place_whatever_their_messages(admin_client):
    first, last = times.now(-900), times.now(-10)
    make_letter(error_message="order 1", died_at=first, queue="other")
    make_letter(error_message="order 2", died_at=times.now(-100), reason="exhausted")
    make_letter(error_message="order 3", died_at=last)
    for other in ({"task_name": "shop.other"}, {"error_type": "ValueError"}, {"place": "shop.tax"}):
        make_letter(**other)
    make_letter(status="resolved")
    groups = admin_client.get(url("deadletter_changelist", view="groups")).context["groups"]
    assert [group.size.value for group, _ in groups] == [3, 1, 1, 1]
    largest, query = groups[0]
    assert (largest.first_seen, largest.last_seen, largest.example.error_message) == (first, last, "order 3")
    assert "3 dead letters" in text(admin_client.get(f"{url('deadletter_changelist')}?{query}"))


def test_a_count_past_the_budget_says_that_it_is_an_estimate(monkeypatch):
    monkeypatch.setattr(selection, "COUNTED", 100)
    make_letters(234)
    make_letters(30, task_name="small")
    amounts = selection.Selection(LetterFilters({})).amounts("task_name")
    large = "about 230" if connection.vendor == "postgresql" else "234"
    assert {task: str(amount) for (task,), amount in amounts.items()} == {
        "shop.send_order": large,
        "small": "30",
    }


def test_every_number_of_the_overview_is_the_count_of_the_list_that_it_links_to(admin_client):
    fill()
    circuit = Circuit.objects.create(id="c", policy="erp", state="open")
    for gate in (circuit.gate, circuit.gate, gates.pause(policy="erp").gate):
        make_job(state="held", gate=gate)
    for state in states.UNFINISHED:
        make_job(state=state)
    overview = admin_client.get(url("overview_changelist"))
    counted = [(href, re.search(r"\d+$", label)) for href, label in links(overview) if "since=" not in href]
    counted = [(href, int(number[0])) for href, number in counted if number]
    assert len(counted) >= 19
    assert "Running 4 Queued 25 Waiting 26" in text(overview)
    assert [(href, admin_client.get(href).context["total"].value) for href, _ in counted] == counted


def test_the_overview_shows_the_oldest_overdue_job_and_that_no_worker_is_alive(admin_client):
    make_job(due_at=times.now(-60))
    oldest = make_job(due_at=times.now(-7200))
    page = admin_client.get(url("overview_changelist"))
    assert (url("job_change", oldest.pk), "Oldest overdue 2 h") in links(page)
    assert "No worker is alive." in text(page)


def test_the_overview_names_a_queue_that_has_due_jobs_and_no_worker(admin_client):
    now = times.now()
    Worker.objects.create(id="w", slots=1, queues=["celery"], started_at=now, seen_at=now, lease_ends=2**40)
    for queue in ("celery", "<renamed>"):
        make_job(queue=queue, due_at=times.now(-90))
    make_job(queue="not due")
    shown = text(admin_client.get(url("overview_changelist")))
    assert re.findall("No worker serves the queue “(.*?)”", shown) == ["<renamed>"]


def test_the_chart_sums_the_chosen_span_and_policy(admin_client):
    minute = int(clock.now() // 60)
    for ago, policy in ((1, "erp"), (2, "mail"), (200, "erp")):
        MinuteStats.objects.create(
            minute=minute - ago, policy=policy, succeeded=1000, retried=30, timed_out=2, died=1
        )

    def shown(**query):
        return text(admin_client.get(url("overview_changelist", **query)))

    assert "Successes 2,000 Retries 60 Timeouts 4 Deaths 2" in shown()
    assert "Successes 3,000" in shown(span="7d")
    assert "Successes 1,000" in shown(policy="erp")


def test_an_empty_or_refused_list_says_why(admin_client):
    make_letter(status="resolved", key="order-7")

    def shown(model, **query):
        return text(admin_client.get(url(f"{model}_changelist", **query)))

    assert "Only open letters are shown" in shown("deadletter")
    assert "1 dead letter" in shown("deadletter", q="order-7")
    assert "Did you mean “shop.send_order”?" in shown("job", task="Shop.Send_Order2")
    assert "needs a whole key or task id" in shown("job", q="order")
    refused = shown("job", since="teatime")
    assert "“teatime” is not a time" in refused
    assert "order-7" not in refused
    assert "all matching" not in refused


def test_no_page_makes_more_queries_for_more_rows(admin_client, world):
    def counts():
        addresses = [
            url(f"{model}_changelist") for model in ("overview", "job", "deadletter", "circuit", "pause")
        ]
        addresses += [url(f"{model}_changelist") for model in ("action", "retrypolicy", "replaybatch")]
        addresses += [url("deadletter_changelist", view="groups"), url("deadletter_change", world.letter.pk)]
        found = {}
        for address in addresses:
            with CaptureQueriesContext(connection) as queries:
                admin_client.get(address)
            found[address] = len(queries)
        return found

    make_job(state="queued", waiting_for=None)  # Where there are limits, each lane costs a query.
    counts()
    few = counts()
    fill()
    for name in "abcde":
        Circuit.objects.create(id=name, policy=name, state="open")
        RetryPolicy.objects.create(name=name)
        gates.pause(policy=name)
        make_attempt(world.letter.job)
        make_step(world.letter.job, name)
        make_job(root_id=world.letter.task_id)
    DeadLetter.objects.filter(task_name="a").discard()
    assert counts() == few
