import os
import re

import pytest
from django.db import connections
from hypothesis import HealthCheck, settings

from tests.support.browser import open_page
from tests.support.servers import MariaDB, MissingProgram, MySQL, Postgres, RabbitMQ, Redis

settings.register_profile(
    "quick", derandomize=True, max_examples=50, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--database",
        choices=["sqlite", "postgres", "mariadb", "mysql"],
        default="sqlite",
        help="where Django's test database lives (default: a temporary SQLite file)",
    )


_EXTENDED = (
    r"tests/(worker|upgrade)/.*(mariadb|mysql|pgbouncer|quorum|s pool)",  # A second kind of server.
    r"tests/worker/test_(claiming|crash_points|identity)\.py.*\[(rabbitmq|classic)",
    r"tests/worker/.*consumer_timeout",
    r"tests/(demo/test_order|demo/test_visit|worker/test_incidents)",  # Stories from start to end.
    r"tests/tenants/.*\[both",
    r"tests/worker/test_pipelining\.py.*die_or_retire",
    r"tests/support/",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the extended tests, and put first the slow ones, so that no process ends long after the others."""
    for item in items:
        if any(re.match(pattern, item.nodeid, re.IGNORECASE) for pattern in _EXTENDED):
            item.add_marker(pytest.mark.extended)
    items.sort(key=lambda item: not item.nodeid.startswith(("tests/chaos", "tests/demo", "tests/worker")))


def skip_without_program():
    """Turn a missing program into a skip, except in CI, where a skip would hide untested code."""
    try:
        return (yield)
    except MissingProgram as missing:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(missing))


pytest_runtest_setup = pytest_runtest_call = pytest.hookimpl(wrapper=True)(skip_without_program)


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    with MariaDB() as server:
        yield server


@pytest.fixture(scope="session")
def mysql():
    with MySQL() as server:
        yield server


@pytest.fixture(scope="session")
def redis():
    with Redis() as server:
        yield server


@pytest.fixture(scope="session")
def rabbitmq():
    with RabbitMQ() as server:
        yield server


@pytest.fixture(scope="session")
def django_db_modify_db_settings(request, tmp_path_factory):
    """Give each test process a database of its own, of the kind that --database names."""
    kind = request.config.getoption("database")
    database = connections["default"].settings_dict
    if kind == "sqlite":
        # A file, because threads cannot share an in-memory database the way they share a real one.
        database["TEST"]["NAME"] = str(tmp_path_factory.mktemp("database") / "test.sqlite3")
    else:
        database.update(request.getfixturevalue(kind).create_database(), OPTIONS={})
        del connections["default"]  # Loading the models has already made one for SQLite.


@pytest.fixture
def page(monkeypatch):
    """A browser page. It lasts one test, because Playwright keeps an event loop running in this thread."""
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "true")
    with open_page() as page:
        yield page
        # Django opens separate connections under an event loop. The next page may have another database.
        for connection in connections.all(initialized_only=True):
            connection.close()
            del connections[connection.alias]
