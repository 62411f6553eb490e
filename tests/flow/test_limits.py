"""The four limits and fairness between tenants, on the virtual clock."""

import random
from collections import Counter

import pytest
from celery import shared_task
from django.db import connection
from django.test.utils import CaptureQueriesContext

from celery_resilient import Policy, TrackedTask
from celery_resilient.core import clock, rates
from celery_resilient.core.decision import Cause
from celery_resilient.core.rates import Rate, Window
from celery_resilient.core.records import Interruption
from celery_resilient.ledger import ledger
from celery_resilient.policy import PolicyError
from django_celery_resilient.models import Job, Pause, RateWindow, RetryPolicy
from tests.flow.tasks import HOOKS, call, errors, export, limit, names, notify, starts

pytestmark = pytest.mark.django_db


@shared_task(base=TrackedTask)
def only_tracked():
    pass


def most_within(times, period):
    return max(sum(first <= each <= first + period for each in times) for first in times)


def test_max_concurrency_spans_a_policys_tasks_and_changes_live(resilient):
    limit(max_concurrency=3)
    for number in range(4):
        call.delay(f"call{number}")
        notify.delay(number, f"notify{number}")
    with resilient.keep_running():
        resilient.drain()
        assert len(resilient.running()) == 3
        limit(max_concurrency=5)
        resilient.drain()
        assert len(resilient.running()) == 5
        limit(max_concurrency=1)
        resilient.drain()
        assert len(resilient.running()) == 5
    resilient.drain()
    assert len(names()) == 8
    assert not Job.objects.exclude(recorded_attempts=0).exists()


def test_a_tenant_at_its_limit_delays_nobody_and_case_matters(resilient):
    limit(tenant_concurrency=2)
    for shop in ["noisy"] * 20 + ["Noisy", "quiet"]:
        notify.delay(shop, shop)
    export.delay("noisy", "export")
    for _ in range(3):
        call.delay("no tenant")
    with resilient.keep_running():
        resilient.drain()
        assert Counter(job.tenant for job in resilient.running()) == {
            "noisy": 2,
            "Noisy": 1,
            "quiet": 1,
            None: 3,
        }


def test_tenants_take_turns_with_no_setting_across_tasks(resilient):
    for shop in "aaaaaabbc":
        notify.delay(shop, shop)
    export.delay("d", "d")
    resilient.drain()
    assert sorted(names()[:4]) == list("abcd")
    assert sorted(names()[4:6]) == list("ab")


def test_a_free_tenant_is_found_behind_many_that_are_at_their_limit(resilient):
    limit(tenant_rate="1/h")
    for shop in [*range(30), *range(30)]:
        notify.delay(shop, "early")
    resilient.advance(1)
    for shop in "xyz":
        notify.delay(shop, "late")
        resilient.advance(0)
    assert Counter(names()) == {"early": 30, "late": 3}


def test_a_job_that_waits_holds_no_slot(resilient):
    limit(max_concurrency=1)
    errors["first"] = [ConnectionError()]
    call.delay("first")
    resilient.advance(1)
    call.delay("second")
    resilient.drain()
    assert names() == ["first", "second", "first"]


@pytest.mark.parametrize(("rate", "most", "period"), [("5/s", 5, 1), ("4/15m", 4, 900), ("6/d", 6, 86400)])
def test_no_window_holds_more_starts_than_the_rate_retries_included(resilient, rate, most, period):
    limit(max_rate=rate, delay=0, breaker=False)
    for number in range(most * 2):
        errors[number] = [ConnectionError()]
        call.delay(number)
    resilient.drain()
    assert len(starts) == most * 4
    assert most_within([start.at for start in starts], period) == most
    assert resilient.elapsed.total_seconds() < 3 * period / 0.9


def test_each_tenant_has_its_own_rate_within_the_policys(resilient):
    limit(tenant_rate="2/m", max_rate="5/m")
    for shop in "aaaabbbbcccc":
        notify.delay(shop, shop)
    resilient.drain()
    assert most_within([start.at for start in starts], 60) == 5
    assert {most_within([each.at for each in starts if each.name == shop], 60) for shop in "abc"} == {2}


def test_a_job_that_starts_late_is_counted_from_its_start(resilient, monkeypatch):
    limit(max_rate="1/m")
    claim, delays = ledger().flow.claim, [30]

    def slowly(*args):
        found = claim(*args)
        if found[0] and delays:
            resilient._fleet.skip(delays.pop())
        return found

    monkeypatch.setattr(ledger().flow, "claim", slowly)
    call.delay("late")
    call.delay("next")
    resilient.drain()
    assert starts[1].at - starts[0].at > 60


def test_a_job_that_is_given_back_uses_none_of_the_rate(resilient):
    limit(max_rate="1/d")
    call.delay("once")
    claimer = resilient._fleet._worker(call.app).claimer
    claimer.poll()
    jobs = [claim.job for claim in claimer.claim(1)]
    ledger().jobs.unclaim(jobs)
    ledger().flow.refund(jobs)
    resilient.advance(1)
    assert (len(jobs), names()) == (1, ["once"])


def test_waiting_for_a_limit_writes_nothing(resilient):
    limit(tenant_rate="1/h", max_concurrency=5)
    for _ in range(3):
        notify.delay("shop", "job")
    resilient.advance(1)
    with CaptureQueriesContext(connection) as queries:
        resilient.advance(60)
    assert [each["sql"] for each in queries if each["sql"].startswith(("UPDATE", "INSERT", "DELETE"))] == []
    assert any("resilient_rate_window" in each["sql"] and "starts" in each["sql"] for each in queries)


def test_a_paused_tenant_uses_none_of_the_rate(resilient):
    limit(max_rate="2/h")
    Pause.objects.create(policy=HOOKS.name, partition="paused")
    for shop in ["paused"] * 5 + ["open"] * 2:
        notify.delay(shop, shop)
    resilient.advance(1)
    assert names() == ["open"] * 2


def test_a_crash_gives_the_slot_back(resilient):
    limit(max_concurrency=1)
    call.delay("a")
    call.delay("b")
    with resilient.keep_running():
        resilient.drain()
        [job] = resilient.running()
        ledger().jobs.rescue(job.pk.hex, job.token, Interruption(Cause.CRASH, "its worker died"))
        resilient.drain()
        assert [each.token != job.token for each in resilient.running()] == [True]


def test_now_goes_to_the_background_only_when_a_limit_applies(resilient):
    limit(tenant_concurrency=1)
    assert call.now("here").ready()
    assert not notify.now("shop", "later").ready()
    assert names() == ["here"]
    resilient.drain()
    assert names() == ["here", "later"]


def test_limits_of_the_default_policy_leave_a_tracked_task_alone(resilient):
    RetryPolicy.objects.create(name="default", max_concurrency=1)
    only_tracked.delay()
    only_tracked.delay()
    with resilient.keep_running(only_tracked):
        resilient.drain()
        assert len(resilient.running()) == 2


def test_a_window_is_deleted_once_no_start_counts(resilient):
    limit(tenant_rate="1/m")
    notify.delay("shop", "job")
    for seconds, left in ((30, 1), (60, 0)):
        resilient.advance(seconds)
        ledger().maintenance.perform("prune windows")
        assert RateWindow.objects.count() == left


@pytest.mark.parametrize("seed", range(3))
def test_a_merged_window_keeps_to_its_rate_and_uses_nine_tenths_of_it(seed):
    chance, rate, entries, times, now = random.Random(seed), Rate(300, 60), [], [], clock.now()
    for _ in range(4000):
        now += chance.uniform(0, 0.15)
        window = Window(rate, entries, now)
        if window.room:
            window.add(now, 1)
            times.append(now)
        entries = window.entries
        assert len(entries) <= 64
    assert all(later - earlier >= 60 for earlier, later in zip(times, times[300:], strict=False))
    assert len(times) >= 0.9 * 300 * (times[-1] - times[0]) / 60


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        (" 10 / S ", "10/s"),
        ("1,000 per day", "1000/d"),
        ("500/15 min", "500/15m"),
        ("5/60s", "5/m"),
        ("3 an hour", "3/h"),
    ],
)
def test_a_rate_is_read_as_people_type_it(typed, clean):
    assert HOOKS.override(max_rate=typed).max_rate == clean
    assert rates.parse(typed) == rates.parse(clean)


@pytest.mark.parametrize(
    ("field", "value", "hint"),
    [
        ("max_rate", 10, "Did you mean '10/s'"),
        ("max_rate", "0.5/s", "Did you mean '1/2s'"),
        ("tenant_rate", "10/fortnight", "such as '10/s'"),
        ("tenant_rate", "0/s", "pause the policy"),
        ("max_rate", "1/0s", "one second to 366 days"),
        ("max_concurrency", 0, "whole number from 1"),
        ("after_dead_letter", "contine", "Did you mean 'continue'"),
    ],
)
def test_a_bad_limit_is_refused_where_it_is_written(field, value, hint):
    with pytest.raises(PolicyError, match=f"{field}.*{hint}"):
        Policy("flow-bad", **{field: value})
