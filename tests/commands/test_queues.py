"""Backlogs, and moving, exporting and purging a queue's jobs."""

from datetime import datetime

import pytest
from django.core.management import CommandError

from celery_resilient.core.message import Message
from celery_resilient.core.records import Labels
from django_celery_resilient import maintenance, times
from django_celery_resilient.models import Action, Job, PendingRevocation, ServedQueue, Worker
from django_celery_resilient.operations import exporting
from tests.commands import shop
from tests.commands.shop import fresh
from tests.manual.pages import ROOT, blocks
from tests.support.servers.base import HOST, free_port

pytestmark = pytest.mark.usefixtures("ledger", "now")


def worker(*queues):
    now = times.now()
    Worker.objects.create(id="w", slots=1, queues=queues, started_at=now, seen_at=now, lease_ends=2**40)
    ServedQueue.objects.bulk_create(ServedQueue(id=name, app="shop", name=name) for name in queues)


@pytest.fixture
def broker(monkeypatch):
    """A function that takes the messages of a queue."""
    monkeypatch.setitem(shop.app.conf, "broker_write_url", "memory://")
    monkeypatch.setitem(shop.app.conf, "broker_url", "memory://")

    def take(queue="celery"):
        with shop.app.connection_for_write() as connection:
            shop.app.amqp.queues[queue](connection).declare()
            return list(iter(lambda: connection.default_channel.basic_get(queue, no_ack=True), None))

    take()
    return take


def test_each_queue_has_its_runnable_jobs_and_the_age_of_the_oldest(resilient):
    worker("celery", "idle")
    shop.job("queued", due_at=times.now(5))  # Its sender's clock is ahead.
    shop.job(due_at=times.now(-42))
    shop.job(), shop.job("held"), shop.job("running"), shop.job("queued", via_broker=True)
    shop.job("unnotified", queue="old", due_at=times.now(-7))
    assert resilient("queues", "--json") == [
        {"queue": "celery", "runnable": 2, "oldest_seconds": 42, "workers": 1, "blocked": 0},
        {"queue": "idle", "runnable": 0, "oldest_seconds": 0, "workers": 1, "blocked": 0},
        {"queue": "old", "runnable": 1, "oldest_seconds": 7, "workers": 0, "blocked": 0},
    ]


def test_moved_jobs_keep_their_state_and_time_and_are_found_in_the_new_queue(resilient):
    worker("new")
    waiting, held, running, letter = shop.job(), shop.job("held"), shop.job("running"), shop.letter()
    other = shop.job(queue="other")
    report = resilient("move", "--queue", "celery", "--to", " new ", "--json")
    assert (report["count"], report["running"]) == (3, 1)
    for job in (waiting, held, letter.job):
        moved = fresh(job)
        assert (moved.state, moved.due_at, moved.queue) == (job.state, job.due_at, "new")
        assert Message.unpack(moved.message).queue == "new"
        assert moved.lane == Labels(job.app, "", job.task_name, "new").lane
    assert (fresh(letter).queue, fresh(running).queue, fresh(other).queue) == ("new", "celery", "other")
    assert {lane.queue for lane in maintenance.agenda().lanes} == {"new", "other"}
    assert resilient("move", "--queue", "new", "--to", "new", "--json")["count"] == 0


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (["--to", "nwe", "--all"], "no queue 'nwe'. Did you mean 'new'"),
        (["--to", "new"], "Give ids or filters"),
        (["--to", " ", "--all", "--force"], "1 to 200 characters"),
        (["--to", "q" * 201, "--all", "--force", "--dry-run"], "1 to 200 characters"),
    ],
)
def test_a_move_that_would_strand_jobs_is_refused(resilient, line, words):
    worker("new")
    job = shop.job()
    with pytest.raises(CommandError, match=words):
        resilient("move", *line)
    assert fresh(job).queue == "celery"


def test_exported_jobs_are_ordinary_messages_with_their_time_and_retries(resilient, broker):
    queued, waiting = shop.job("queued", due_at=times.now()), shop.job(failures=2)
    assert resilient("export", "--all", "--dry-run", "--json")["count"] == 2
    assert not broker()
    assert resilient("export", "--all", "--json")["count"] == 2
    first, second = broker()
    assert (first.decode()[0], first.headers["eta"], second.headers["retries"]) == ([7], None, 2)
    assert datetime.fromisoformat(second.headers["eta"]) == waiting.due_at
    assert [(job.state, job.message) for job in map(fresh, (queued, waiting))] == [("published", None)] * 2
    assert Action.objects.filter(verb="export").count() == 2
    assert (resilient("export", "--all", "--json")["count"], broker()) == (0, [])


def test_held_jobs_and_jobs_with_finished_steps_are_exported_only_on_request(resilient, broker):
    shop.job("held"), shop.job("running"), shop.letter()
    shop.job("held", waiting_for="signal"), shop.job("queued", parent_id=shop.job("succeeded").pk)
    shop.steps(shop.job(), charge="done")
    for flags, left, published in (([], 5, 0), (["--held"], 4, 1), (["--with-steps"], 3, 1)):
        with pytest.raises(CommandError, match=f"stay in the ledger: {left}"):
            resilient("export", "--all", *flags)
        assert len(broker()) == published


def test_an_export_leaves_another_apps_jobs(resilient, broker):
    ServedQueue.objects.create(id="b", app="billing", name="celery")
    job = shop.job(app="billing")
    assert (resilient("export", "--all", "--json")["count"], fresh(job).state) == (0, "waiting")


def test_jobs_stay_if_the_broker_is_away(resilient, monkeypatch):
    monkeypatch.setitem(shop.app.conf, "broker_write_url", f"redis://{HOST}:{free_port()}")
    job = shop.job()
    with pytest.raises(CommandError, match="The export stopped"):
        resilient("export", "--all")
    assert fresh(job).state == "waiting"


def test_an_export_that_fails_half_way_publishes_each_job_once(resilient, broker, monkeypatch):
    shop.jobs(3)
    publish, calls = exporting.publish, iter(range(9))

    def second_fails(*args):
        if next(calls) == 1:
            raise ConnectionResetError
        publish(*args)

    monkeypatch.setattr(exporting, "publish", second_fails)
    with pytest.raises(CommandError, match="can be run again"):
        resilient("export", "--all")
    assert sorted(Job.objects.values_list("state", flat=True)) == ["published", "waiting", "waiting"]
    resilient("export", "--all")
    assert len({message.headers["resilient_job"] for message in broker()}) == 3 == Action.objects.count()


def test_celerys_purge_cancels_queued_jobs_and_says_what_will_still_run(broker, caplog):
    queued, waiting, elsewhere = shop.job("queued"), shop.job(), shop.job("queued", queue="elsewhere")
    with shop.app.connection_for_write() as connection:
        assert shop.app.control.purge(connection) == 1
    assert [job.state for job in map(fresh, (queued, waiting, elsewhere))] == [
        "cancelled",
        "waiting",
        "queued",
    ]
    assert PendingRevocation.objects.count() == 1
    assert "will still run: 1" in caplog.text


def test_the_recipe_for_a_staging_copy_empties_the_ledger(resilient):
    shop.job("running"), shop.steps(shop.letter().job, charge="done")
    resilient("policies", "shop-erp", "--set", "delay=1m")
    resilient("replay", "--all", "--background")
    exec(blocks(ROOT / "docs" / "recipes.md", "python")[-1], {})
    assert not Job.objects.exists()
    assert not maintenance.agenda().duties
