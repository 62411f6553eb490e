"""The command's options, and what it says when it cannot run."""

import signal
import socket
import subprocess

import dj_database_url
import httpx
import psycopg
import pytest

from resilient_demo import cli, preflight
from resilient_demo.services import DemoError
from tests.demo.running import COMMAND, Demo
from tests.support.servers.base import free_port
from tests.support.stack import eventually


def refusal(*options):
    ports = [f"--port={free_port()}", f"--flower-port={free_port()}"]
    ended = subprocess.run(
        [COMMAND, *ports, *options], capture_output=True, text=True, timeout=60, check=False
    )
    assert ended.returncode == 1
    assert "Traceback" not in ended.stderr
    return ended.stderr


@pytest.fixture
def own_socket():
    """Bound, so that nothing else has its port. It refuses connections until it listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


@pytest.mark.parametrize("option", ["--port", "--flower-port"])
def test_a_busy_port_is_refused_with_the_option_that_changes_it(own_socket, option):
    own_socket.listen()
    port = own_socket.getsockname()[1]
    message = refusal(f"{option}={port}")
    assert message.startswith(f"Port {port} cannot be used")
    assert f"Choose another with {option}." in message


@pytest.mark.parametrize(("option", "scheme"), [("--broker", "amqp"), ("--database", "postgres")])
def test_a_server_that_does_not_answer_is_reported_without_its_password(own_socket, option, scheme):
    message = refusal(option, f"{scheme}://me:hunter2@127.0.0.1:{own_socket.getsockname()[1]}/shop")
    assert message.startswith(f"{option} cannot be reached")
    assert "hunter2" not in message


@pytest.mark.parametrize(
    ("check", "url", "advice"),
    [
        (preflight.check_broker, "localhost", "takes a URL such as redis://"),
        (preflight.check_broker, "redis://", "pip install 'celery"),
        (preflight.checked_database_url, "shop.db", "takes a postgres://"),
        (preflight.checked_database_url, "sqlite://", "must end in the name"),
        (preflight.checked_database_url, "postgres:///shop", "pip install 'psycopg"),
        (preflight.checked_database_url, "mysql:///shop", "pip install mysqlclient"),
    ],
)
def test_a_bad_url_or_a_missing_driver_says_what_to_do(monkeypatch, check, url, advice):
    monkeypatch.setattr(preflight, "find_spec", lambda _name: None)
    monkeypatch.setattr(preflight, "Connection", None)
    with pytest.raises(DemoError, match=advice):
        check(url)


def test_a_relative_sqlite_file_is_the_same_file_for_every_process(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    url = preflight.checked_database_url("sqlite:///my shop.db")
    assert dj_database_url.parse(url)["NAME"] == str(tmp_path / "my shop.db")


def test_without_its_extra_it_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(cli, "find_spec", lambda _name: None)
    with pytest.raises(SystemExit, match=r"pip install 'celery-resilient\[demo\]'"):
        cli.main([])


def test_it_runs_on_redis_and_postgresql_and_stops_on_sigterm(tmp_path, redis, postgres):
    database = postgres.url_of(postgres.create_database()["NAME"])
    with Demo(tmp_path, "--broker", f" {redis.fresh_url()} ", "--database", database) as demo:
        assert demo.password
        with psycopg.connect(database, autocommit=True) as client:
            reserved = "SELECT id FROM resilient_demo_order WHERE status = 'reserved'"
            eventually(lambda: client.execute(reserved).fetchone(), timeout=60)
        assert httpx.get(f"{demo.url}/admin/login/", trust_env=False).is_success
        assert demo.stop(signal.SIGTERM) == (0, [])
