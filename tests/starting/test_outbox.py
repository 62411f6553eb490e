"""`at` and `delay_on_commit`."""

import os
from contextlib import suppress
from datetime import date, datetime, timedelta
from unittest import mock
from zoneinfo import ZoneInfo

import pytest
from celery import shared_task
from django.db import connections, transaction
from django.db.utils import ConnectionHandler

from celery_resilient import ResilientTask
from celery_resilient.sending import wakeups
from django_celery_resilient.ledger import storage
from django_celery_resilient.models import Job
from tests.starting.tasks import steady, values


def test_at_runs_at_its_time_in_any_zone_and_not_before(resilient, routed):
    result = routed.at((resilient.now + timedelta(days=400)).astimezone(ZoneInfo("Asia/Tokyo")), value=7)
    row = resilient.job(result).row
    assert (row.state, row.key, row.queue) == ("waiting", "order-7", "orders")
    resilient.advance(timedelta(days=400, seconds=-1))
    assert values() == []
    resilient.advance(1)
    assert result.get() == 7


def test_at_a_time_that_has_passed_runs_at_once(resilient):
    steady.at(resilient.now - timedelta(days=1), 7)
    resilient.advance()
    assert values() == [7]


@pytest.mark.parametrize(
    ("when", "words"),
    [(datetime.fromisoformat("2030-01-01"), "time zone"), (date(2030, 1, 1), "datetime"), (60, "datetime")],
)
def test_at_refuses_what_is_not_one_moment(when, words):
    with pytest.raises((TypeError, ValueError), match=words):
        steady.at(when, 7)


STARTS = {
    "at": lambda kit, *args: steady.at(kit.now, *args),
    "delay_on_commit": lambda kit, *args: steady.delay_on_commit(*args),
    "apply_async_on_commit": lambda kit, *args: steady.apply_async_on_commit(args),
}


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_a_job_is_committed_or_rolled_back_with_its_caller(resilient, start):
    with transaction.atomic():
        start(resilient, "kept")
        with suppress(KeyError), transaction.atomic():
            start(resilient, "undone")
            raise KeyError
    resilient.drain()
    assert (values(), resilient.elapsed) == (["kept"], timedelta())


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_wrong_arguments_are_refused_in_the_caller(resilient, start):
    with pytest.raises(TypeError):
        start(resilient)


@pytest.mark.django_db(transaction=True)
def test_the_caller_wakes_a_worker_only_after_its_commit(resilient):
    with mock.patch.object(wakeups, "send") as wake:
        with transaction.atomic():
            steady.delay_on_commit(7)
            assert (resilient.job().state, wake.call_count) == ("queued", 0)
        assert wake.call_count == 1
    resilient.advance()
    assert values() == [7]


def test_celerys_options_are_honoured(resilient):
    result = steady.apply_async_on_commit((1,), task_id="mine", countdown=60, queue="slow", link=steady.s())
    late = steady.apply_async_on_commit((2,), eta=resilient.now + timedelta(hours=1), expires=30)
    resilient.advance(59)
    assert (values(), resilient.job("mine").row.queue, late.state) == ([], "slow", "REVOKED")
    resilient.drain()
    assert (result.id, values(), resilient.elapsed) == ("mine", [1, 1], timedelta(seconds=60))


def test_secrets_are_masked_in_the_stored_job(resilient):
    steady.delay_on_commit(7, "hunter2-hunter2")
    assert "hunter2" not in resilient.job().row.arguments


def test_a_message_too_large_for_the_database_is_refused(resilient):
    with (
        mock.patch.object(storage, "capacity", return_value=100_000),
        pytest.raises(ValueError, match="pass a reference"),
    ):
        steady.delay_on_commit(7, os.urandom(200_000).hex())


class TenantTask(ResilientTask):
    sent = 0

    def apply_async(self, args=None, kwargs=None, **options):
        TenantTask.sent += 1
        return super().apply_async(args, kwargs, **options, headers={"tenant": "acme"})


@shared_task(base=TenantTask, bind=True)
def tenant(self):
    if self.attempt == 1:
        self.retry_later("once more", after=5)
    return self.request.tenant


@pytest.mark.parametrize("start", ["delay_on_commit", "now"])
def test_the_projects_apply_async_builds_the_message_once(resilient, start):
    TenantTask.sent = 0
    result = getattr(tenant, start)()
    resilient.drain()
    assert (result.get(), TenantTask.sent) == ("acme", 1)


@pytest.fixture
def other_database():
    handler = ConnectionHandler(
        {"default": {}, "other": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
    )
    connections["other"] = handler["other"]
    everyone = [connections["default"], handler["other"]]
    with mock.patch.object(connections, "all", return_value=everyone):
        yield "other"
    del connections["other"]


def test_a_transaction_on_another_database_is_waited_for_with_a_warning(resilient, other_database):
    with suppress(KeyError), transaction.atomic(other_database):
        with pytest.warns(RuntimeWarning, match="cannot be atomic"):
            steady.delay_on_commit("undone")
        raise KeyError
    with transaction.atomic(other_database):
        with pytest.warns(RuntimeWarning):
            steady.delay_on_commit("kept")
        assert not Job.objects.exists()
    resilient.drain()
    assert values() == ["kept"]
