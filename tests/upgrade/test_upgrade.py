"""The released code leaves jobs in every state, and this code finishes them."""

import signal
import time
from collections import Counter

import pytest
from django.core.management import CommandError, call_command

from django_celery_resilient.models import DeadLetter, Job, Pause, PendingRevocation
from django_celery_resilient.operations import gates, jobs
from tests.project import journal
from tests.support.release import ReleasedStack
from tests.support.stack import eventually, sqlite_in
from tests.upgrade import tasks

ROUTES = {"routed": {"exchange": "media", "routing_key": "video.compress"}}
QUEUES = {"celery": {}, "video": {"exchange": "media", "routing_key": "video.compress"}}


@pytest.fixture(params=["postgres", "mariadb", "sqlite"])
def stack(request, redis, tmp_path, django_db_blocker):
    if request.param == "sqlite":
        database = sqlite_in(tmp_path)
    else:
        server = request.getfixturevalue(request.param)
        database = server.create_database()
        if request.param == "mariadb":
            server.execute(f"ALTER DATABASE {database['NAME']} CHARACTER SET latin1")
    stack = ReleasedStack(
        tmp_path,
        "tests.upgrade.old_sender",
        broker=redis.fresh_url(),
        database=database,
        modules=[tasks],
        celery={
            "task_routes": ROUTES,
            "task_queues": QUEUES,
            "broker_transport_options": {"visibility_timeout": 3},
        },
        django={"CELERY_RESILIENT_LEASE": 2},
    )
    with django_db_blocker.unblock(), stack:
        yield stack
        print(stack.logs())  # Shown if the test has failed.


def states():
    return Counter(Job.objects.values_list("state", flat=True))


def ran():
    return sorted(each.job for each in journal.read("ran"))


def test_every_job_of_the_release_runs_once_after_the_upgrade(stack):
    # The second sleeps through the migration, and then meets the new tables.
    old, frozen = stack.start_worker(wait=False), stack.start_worker("-Q", "video", wait=False)
    stack.send("for_the_worker")
    stack.ready(frozen)
    eventually(lambda: len(journal.read("hanging")) == 2)
    eventually(lambda: states() == {"dead": 1, "waiting": 3, "held": 1, "succeeded": 1, "running": 2})
    with pytest.raises(CommandError, match=f"Stop the workers.*{old.name}"):
        call_command("migrate", verbosity=0)

    old.kill()
    frozen.signal_all(signal.SIGSTOP)
    stack.send("with_no_worker")
    eventually(lambda: call_command("migrate", verbosity=0) is None)

    assert states() == {
        "dead": 1,
        "waiting": 4,
        "held": 1,
        "succeeded": 1,
        "cancelled": 1,
        "queued": 1,
        "running": 1,
        "finishing": 1,
    }
    assert PendingRevocation.objects.count() == 1
    assert Job.objects.get(arguments__contains="timer").priority == 3
    assert DeadLetter.objects.get().error_message == "naïve 😀"
    before = ran()

    frozen.signal_all(signal.SIGCONT)
    stack.app.control.add_consumer("celery", destination=[frozen.name], reply=True, timeout=20)
    starting = stack.start_worker(wait=False)
    stack.send("on_the_new_tables")
    eventually(lambda: "resilient_dial" in starting.log and "waits in the ledger" in frozen.log)
    time.sleep(1)  # For it to do harm, if it can.
    assert (ran(), len(journal.read("refused"))) == (before, 1)
    assert f"{starting.name} ready" not in starting.log
    stack.kill_all()

    (stack.folder / "upgraded").touch()
    stack.is_upgraded = True
    stack.start_worker()
    DeadLetter.objects.all().replay()
    gates.resume(Pause.objects.all())
    jobs.run_now(Job.objects.all())
    expected = [
        *("succeeded", "letter", "retry 1", "before the sleep", "after the sleep, kept", "timer", "held"),
        *("running", "finishing", "its hook", "routed", "unread", "unread tracked", "unread copy"),
        *("late", "late timer"),
    ]
    eventually(
        lambda: set(ran()) == set(expected) and set(states()) == {"succeeded", "cancelled", "published"}
    )
    assert ran() == sorted(expected)
    assert DeadLetter.objects.get().status == "resolved"
    assert not PendingRevocation.objects.exists()
