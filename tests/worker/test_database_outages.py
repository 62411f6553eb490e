"""The database goes away in mid-job, for longer than the lease."""

import time
from contextlib import ExitStack

import pytest
from django.db import connection, transaction

from django_celery_resilient.models import DeadLetter, RetryPolicy, Worker
from tests.project.journal import read
from tests.support.servers import MariaDB, PgBouncer, Postgres
from tests.support.stack import eventually
from tests.worker import fault_tasks as tasks
from tests.worker.faults import LEASE, SHORT_LEASE, assert_no_fault_in, causes, job_of, started


@pytest.fixture(scope="module")
def own_postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def database(request, own_postgres):
    """A server to kill, and the settings by which workers reach it."""
    own_postgres.start()
    with ExitStack() as servers:
        if request.param == "mariadb":
            mariadb = servers.enter_context(MariaDB())
            yield mariadb, mariadb.create_database()
        elif request.param == "pgbouncer":
            yield own_postgres, servers.enter_context(PgBouncer(own_postgres)).create_database()
        else:
            options = {"pool": {"min_size": 1}} if request.param == "django's pool" else {}
            yield own_postgres, own_postgres.create_database() | {"OPTIONS": options}


def wait_until_all_have_judged(workers):
    """Each has had the database for long enough to declare another dead, and has had time to do so."""
    since = time.time()

    def beats():
        connection.close_if_unusable_or_obsolete()
        return [beat.timestamp() for beat in Worker.objects.values_list("seen_at", flat=True)]

    eventually(lambda: sum(beat > since + 1.5 * LEASE for beat in beats()) == len(workers), timeout=60)


@pytest.mark.parametrize("database", ["postgres", "django's pool", "pgbouncer", "mariadb"], indirect=True)
def test_nothing_is_lost_no_crash_is_counted_and_work_resumes(open_stack, database):
    server, settings = database
    stack = open_stack(tasks, database=settings, django=SHORT_LEASE)
    workers = [stack.start_worker(pool=pool, concurrency=3, wait=False) for pool in ("prefork", "gevent")]
    results = [
        tasks.held.delay("through"),
        tasks.held.delay("ending"),
        tasks.held_then_flaky.delay("failing"),
    ]
    started("through"), started("ending"), started("failing")
    wait_until_all_have_judged(workers)

    stack.stop_server(server)
    tasks.let_go("ending"), tasks.let_go("failing")
    results += [tasks.quick.delay("arriving"), tasks.quick.apply_async(("waiting",), countdown=1)]
    time.sleep(1.5 * LEASE)  # The outage.
    assert read("arriving") == read("waiting") == [], "nothing runs unrecorded"
    server.start()

    wait_until_all_have_judged(workers)
    tasks.let_go("through")
    assert [causes(job_of(result, "succeeded")) for result in results] == [[], [], ["error"], [], []]
    assert [len(read(name)) for name in ("through", "ending", "failing", "arriving", "waiting")] == [
        1,
        1,
        2,
        1,
        1,
    ]
    assert all(worker.log.count("is away") <= 4 for worker in workers), "once for each process"
    assert_no_fault_in(*workers)


def test_a_database_that_hangs_makes_no_worker_look_dead(open_stack, own_postgres):
    stack = open_stack(tasks, database=own_postgres.start().create_database(), django=SHORT_LEASE)
    workers = stack.start_workers(2, concurrency=1)
    result = tasks.held.delay("through")
    started("through")
    wait_until_all_have_judged(workers)
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("LOCK TABLE resilient_worker")
        time.sleep(1.5 * LEASE)  # The outage.
    wait_until_all_have_judged(workers)
    tasks.let_go("through")
    assert (causes(job_of(result, "succeeded")), len(read("through"))) == ([], 1)


def test_workers_keep_the_last_good_policy_while_the_database_is_away(open_stack, own_postgres):
    stack = open_stack(tasks, database=own_postgres.start().create_database())
    RetryPolicy.objects.create(name="overridden", max_attempts=1)
    worker = stack.start_worker()
    result = tasks.held_under_override.delay("deciding")
    started("deciding")
    stack.stop_server(own_postgres)
    tasks.let_go("deciding")
    eventually(
        lambda: "ForkPoolWorker" in "".join(line for line in worker.log.splitlines() if "is away" in line)
    )
    own_postgres.start()
    assert job_of(result, "dead").letter.why.endswith("attempt 1 of 1")


def test_a_tasks_own_dead_connection_or_aborted_transaction_does_not_reach_the_ledger(open_stack):
    stack = open_stack(tasks, backend="django-db")
    worker = stack.start_worker(concurrency=1)
    lost, aborted = tasks.losing_its_connection.delay("lost"), tasks.aborting_its_transaction.delay("aborted")
    assert (causes(job_of(lost, "succeeded")), lost.state) == (["error"], "SUCCESS")
    job_of(aborted, "dead")
    assert DeadLetter.objects.get().error_type.endswith("DataError")
    assert (len(read("aborted")), "is away" in worker.log) == (1, False)
