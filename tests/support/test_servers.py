import signal
import subprocess
import sys
import time
from pathlib import Path

import kombu
import psutil
import pytest
import redis as redis_client
from django.db import connection
from django.db.utils import ConnectionHandler

from tests.support.servers import MariaDB, MissingProgram, PgBouncer, Postgres, RabbitMQ, Redis, find_program

QUORUM = kombu.Queue("jobs", queue_arguments={"x-queue-type": "quorum"})


def processes_in(directory):
    return [
        process
        for process in psutil.process_iter(["cwd"])
        if Path(process.info["cwd"] or "/").is_relative_to(directory)
    ]


def query(database, sql):
    client = ConnectionHandler({"default": database})["default"]
    try:
        with client.cursor() as cursor:
            cursor.execute(sql)
            return list(cursor.fetchall()) if cursor.description else None
    finally:
        client.close()


@pytest.fixture
def any_database(django_db_blocker):
    with django_db_blocker.unblock():
        yield


@pytest.mark.usefixtures("any_database")
@pytest.mark.parametrize("kind", [Postgres, MariaDB])
def test_a_killed_database_comes_back_with_its_rows(kind):
    with kind() as server:
        database = server.create_database()
        query(database, "CREATE TABLE numbers (n integer)")
        query(database, "INSERT INTO numbers VALUES (7)")
        server.kill()
        assert processes_in(server.directory) == []
        server.start()
        assert query(database, "SELECT n FROM numbers") == [(7,)]


@pytest.mark.usefixtures("any_database")
def test_pgbouncer_hands_one_server_connection_to_successive_clients(postgres):
    with PgBouncer(postgres) as bouncer:
        database = bouncer.create_database()
        assert query(database, "SELECT pg_backend_pid()") == query(database, "SELECT pg_backend_pid()")


@pytest.mark.parametrize(("durable", "kept"), [(True, b"value"), (False, None)])
def test_a_killed_redis_keeps_its_keys_only_if_durable(durable, kept):
    with Redis(durable=durable) as server:
        with redis_client.Redis.from_url(server.url) as client:
            client.set("key", "value")
        server.kill()
        server.start()
        with redis_client.Redis.from_url(server.url) as client:
            assert client.get("key") == kept


def test_a_killed_rabbitmq_comes_back_with_its_quorum_queues():
    with RabbitMQ(config=["consumer_timeout = 60000"], advanced={"channel_tick_interval": 500}) as server:
        url = server.fresh_url()
        with kombu.Connection(url, transport_options={"confirm_publish": True}) as broker:
            broker.Producer().publish("hello", routing_key=QUORUM.name, declare=[QUORUM])
        listening = [s for p in processes_in(server.directory) for s in p.net_connections() if not s.raddr]
        assert {socket.laddr.ip for socket in listening} <= {"127.0.0.1", "::1"}
        time.sleep(6)  # See the class's docstring.
        server.kill()
        assert processes_in(server.directory) == []
        server.start()
        with kombu.Connection(url) as broker, broker.SimpleQueue(QUORUM) as queue:
            assert queue.get(timeout=30).payload == "hello"


@pytest.mark.parametrize("kind", ["redis", "rabbitmq"])
def test_a_fresh_url_sees_no_earlier_message(request, kind):
    server = request.getfixturevalue(kind)
    with kombu.Connection(server.fresh_url()) as broker, broker.SimpleQueue("jobs") as queue:
        queue.put("hello")
    with kombu.Connection(server.fresh_url()) as broker, broker.SimpleQueue("jobs") as queue:
        queue.put("again")
        assert queue.get(timeout=10).payload == "again"


@pytest.mark.usefixtures("postgres")  # Skips if it is not installed.
def test_nothing_is_left_when_the_owner_is_killed(pytestconfig):
    script = (
        "import os; from tests.support.servers import Postgres;"
        "print(Postgres().start().directory, flush=True); os.kill(os.getpid(), 9)"
    )
    owner = subprocess.run(
        [sys.executable, "-c", script], cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False
    )
    assert owner.returncode == -signal.SIGKILL, owner.stderr
    directory = Path(owner.stdout.strip())
    deadline = time.monotonic() + 20
    while directory.exists() or processes_in(directory):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_server_that_cannot_start_shows_its_log():
    with pytest.raises(RuntimeError, match=r"(?s)exited while starting.*no_such_setting"):
        RabbitMQ(config=["no_such_setting = 1"]).start()


def test_a_missing_program_says_how_to_get_it():
    with pytest.raises(MissingProgram, match="apt-get install its-package"):
        find_program("no-such-program", package="its-package")


@pytest.mark.django_db
def test_the_database_option_chooses_the_test_database(pytestconfig):
    vendors = {"sqlite": "sqlite", "postgres": "postgresql", "mariadb": "mysql"}
    assert connection.vendor == vendors[pytestconfig.getoption("database")]
    assert "auth_user" in connection.introspection.table_names()


def test_the_browser_reaches_the_admin(live_server, page):
    page.goto(f"{live_server.url}/admin/")
    assert "Log in" in page.title()
