import asyncio
import threading
from contextlib import closing

import pymysql
import pytest
from django.db.utils import ConnectionHandler

from celery_resilient.classify import classify
from tests.classify.support import (
    LONG,
    NOW,
    PERMANENT,
    SHORT,
    TIMEOUT,
    TRANSIENT,
    judged,
    never_accepting,
    refusing,
)


@pytest.fixture
def connect(request, tmp_path, django_db_blocker):
    """Make Django connections to a new database with two rows."""
    kind, opened = request.param, []
    if kind == "sqlite":
        database = {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": tmp_path / "db",
            "OPTIONS": {"timeout": 0},
        }
    else:
        database = request.getfixturevalue(kind).create_database()

    def connect(**changes):
        opened.append(ConnectionHandler({"default": database | changes})["default"])
        opened[-1].inc_thread_sharing()
        return opened[-1]

    with django_db_blocker.unblock():
        run(connect(), "CREATE TABLE t (id int PRIMARY KEY, n int)", "INSERT INTO t VALUES (1, 0), (2, 0)")
        yield connect
        for connection in opened:
            connection.close()


def on(*kinds):
    return pytest.mark.parametrize("connect", kinds, indirect=True)


def run(connection, *statements):
    with connection.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)
        return cursor.fetchone() if cursor.description else None


@on("sqlite", "postgres", "mariadb")
@pytest.mark.parametrize("sql", ["SELECT nope FROM t", "SELECT * FROM nope", "INSERT INTO t VALUES (1, 0)"])
def test_a_missing_column_or_table_or_a_duplicate_is_permanent(connect, sql):
    assert judged(run, connect(), sql).verdict is PERMANENT


@on("sqlite", "postgres", "mariadb")
def test_a_locked_row_is_transient(connect):
    holder = connect()
    run(holder, "BEGIN", "UPDATE t SET n = 1")
    sql = "UPDATE t SET n = 2" if holder.vendor == "sqlite" else "SELECT * FROM t FOR UPDATE NOWAIT"
    assert judged(run, connect(), sql).verdict is TRANSIENT


@on("postgres", "mariadb")
def test_a_deadlock_is_transient(connect):
    both_hold_one, whys = threading.Barrier(2), []

    def cross(connection, first, second):
        run(connection, "BEGIN", f"UPDATE t SET n = 1 WHERE id = {first}")
        both_hold_one.wait(LONG)
        try:
            run(connection, f"UPDATE t SET n = 1 WHERE id = {second}")
        except Exception as error:
            whys.append(classify(error, now=NOW).why.partition(" (")[0])
        run(connection, "ROLLBACK")

    other = threading.Thread(target=cross, args=(connect(), 1, 2))
    other.start()
    cross(connect(), 2, 1)
    other.join()
    assert whys in (["SQLSTATE 40P01 is transient"], ["MySQL error 1213 is transient"])


@on("postgres", "mariadb")
def test_a_lost_connection_is_transient_and_stays_so(connect):
    victim = connect()
    if victim.vendor == "postgresql":
        run(connect(), f"SELECT pg_terminate_backend({run(victim, 'SELECT pg_backend_pid()')[0]}, 5000)")
    else:
        run(connect(), f"KILL {run(victim, 'SELECT connection_id()')[0]}")
    assert [judged(run, victim, "SELECT 1").verdict for _ in range(3)] == [TRANSIENT] * 3


@on("postgres", "mariadb")
def test_a_server_that_is_down_is_transient_but_a_refused_login_is_not(connect):
    with refusing() as port:
        assert judged(connect(PORT=port).ensure_connection).verdict is TRANSIENT
    assert judged(connect(USER="nobody", PASSWORD="wrong").ensure_connection).verdict is PERMANENT
    assert judged(connect(NAME="nope").ensure_connection).verdict is PERMANENT


@on("postgres", "mariadb")
def test_a_statement_timeout_is_a_timeout(connect):
    connection = connect()
    slow = {
        "postgresql": ("SET statement_timeout = 50", "SELECT pg_sleep(5)"),
        "mysql": ("SET max_statement_time = 0.05", "SELECT sleep(5) FROM t"),
    }
    assert judged(run, connection, *slow[connection.vendor]).verdict is TIMEOUT


def test_pymysql_tells_a_connect_timeout_from_a_read_timeout(mariadb):
    with never_accepting() as port:
        assert (
            judged(pymysql.connect, host="127.0.0.1", port=port, connect_timeout=SHORT).verdict is TRANSIENT
        )
    connection = pymysql.connect(host="127.0.0.1", port=mariadb.port, user=mariadb.user, read_timeout=1)
    assert judged(connection.cursor().execute, "SELECT sleep(2)").verdict is TIMEOUT


@on("mariadb")
@pytest.mark.parametrize(("number", "verdict"), [(1226, TRANSIENT), (1836, TRANSIENT), (1227, PERMANENT)])
def test_a_mysql_resource_limit_or_read_only_mode_is_transient(connect, number, verdict):
    finding = judged(run, connect(), f"SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = {number}")
    assert finding.why.startswith(f"MySQL error {number} is {verdict.value}")


STATES = pytest.mark.parametrize(
    ("state", "verdict"),
    [
        *(
            (state, TRANSIENT)
            for state in ("40001", "08006", "53000", "53100", "53200", "53300", "57P03", "25006")
        ),
        ("57014", TIMEOUT),
        ("42703", PERMANENT),
        ("54000", PERMANENT),
    ],
)


def raising(state):
    return f"DO $$ BEGIN RAISE SQLSTATE '{state}'; END $$"


@STATES
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_sqlalchemy_is_judged_by_its_drivers_sqlstate(postgres, driver, state, verdict):
    pytest.importorskip(driver)
    sqlalchemy = pytest.importorskip("sqlalchemy")
    engine = sqlalchemy.create_engine(
        postgres.url.replace(":", f"+{driver}:", 1), poolclass=sqlalchemy.NullPool
    )
    with closing(engine.connect()) as connection:
        finding = judged(connection.exec_driver_sql, raising(state))
    assert (finding.verdict, finding.why.split()[1]) == (verdict, state)


@STATES
def test_asyncpg_is_judged_by_sqlstate(postgres, state, verdict):
    asyncpg = pytest.importorskip("asyncpg")

    async def call():
        connection = await asyncpg.connect(postgres.url)
        try:
            await connection.execute(raising(state))
        finally:
            await connection.close()

    assert judged(asyncio.run, call()).verdict is verdict
