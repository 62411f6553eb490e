import signal
from pathlib import Path

import psycopg

from .base import HOST
from .database import DatabaseServer
from .programs import find_program


def postgres_program(name):
    # Debian keeps the server's programs off PATH, in a folder for each version.
    newest_first = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    return find_program(name, package="postgresql", prefer=newest_first)


class PostgresProtocol(DatabaseServer):
    engine = "django.db.backends.postgresql"
    scheme = "postgresql"
    user = "postgres"
    default_database = "postgres"
    not_ready = (psycopg.OperationalError,)

    def _connect(self):
        return psycopg.connect(self.url, autocommit=True, connect_timeout=10)


class Postgres(PostgresProtocol):
    """PostgreSQL. Commits always survive `kill()`; with `durable` they also pay for an fsync."""

    stop_signal = signal.SIGINT  # SIGTERM would wait for every client to leave.

    def __init__(self, *, durable=False):
        super().__init__()
        self.durable = durable

    def _prepare(self):
        options = ["--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        self._run(postgres_program("initdb"), "--pgdata=data", f"--username={self.user}", *options)

    def _launch(self):
        self._spawn(
            postgres_program("postgres"),
            *("-D", "data"),
            f"--listen_addresses={HOST}",
            f"--port={self.port}",
            "--unix_socket_directories=",
            "--max_connections=200",
            "--dynamic_shared_memory_type=mmap",  # The default litters /dev/shm when killed.
            f"--fsync={'on' if self.durable else 'off'}",
        )


class PgBouncer(PostgresProtocol):
    """PgBouncer in transaction mode, in front of every database of a running `Postgres`."""

    stop_signal = signal.SIGQUIT  # From 1.23 on, SIGTERM waits for every client to leave.

    def __init__(self, postgres):
        super().__init__()
        self.postgres = postgres

    def create_database(self):
        # A server-side cursor outlives its transaction, so Django requires this behind such a pool.
        return super().create_database() | {"DISABLE_SERVER_SIDE_CURSORS": True}

    def _prepare(self):
        self._write(
            "pgbouncer.ini",
            "[databases]",
            f"* = host={HOST} port={self.postgres.port} user={self.user}",
            "[pgbouncer]",
            f"listen_addr = {HOST}",
            f"listen_port = {self.port}",
            "unix_socket_dir =",
            "auth_type = any",
            "pool_mode = transaction",
            "max_client_conn = 500",
            "server_login_retry = 1",
            "server_round_robin = 1",  # Exposes code that counts on getting the same connection again.
        )

    def _launch(self):
        self._spawn(find_program("pgbouncer", package="pgbouncer"), "pgbouncer.ini")
