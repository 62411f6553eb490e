"""The ledger's own database connections: kept open, bounded in number and safe across forks.

They are not listed in `DATABASES`, so Celery does not close them around each task, and a task's dead
connection or aborted transaction does not touch them.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from django.db import DataError, Error, IntegrityError, ProgrammingError, connections, router
from django.db.backends.base.base import BaseDatabaseWrapper

from celery_resilient.ledger import LedgerUnavailable
from django_celery_resilient.ledger.session import Session
from django_celery_resilient.models import Job

_ALIAS = "celery_resilient"
_MOST = 8
_OUR_OWN_FAULTS = (DataError, IntegrityError, ProgrammingError)

# Without these a vanished server would hold a call for a quarter of an hour.
_DEFAULT_OPTIONS: dict[str, dict[str, Any]] = {
    "postgresql": {
        "connect_timeout": 5,
        "keepalives_idle": 5,
        "keepalives_interval": 2,
        "keepalives_count": 3,
        "tcp_user_timeout": 15_000,
    },
    "mysql": {"connect_timeout": 5},
    "sqlite": {"timeout": 20},
}

_joined = ContextVar("joined", default=False)
_inherited: list[Session] = []
"""A parent's connections. Closing them, as garbage collection would, ends the parent's sessions."""


def write_alias() -> str:
    return router.db_for_write(Job)


class Pool:
    def __init__(self, size: int) -> None:
        self._size = size
        self._all: set[Session] = set()
        self._is_sqlite = False
        self._start_afresh()
        os.register_at_fork(
            before=self._pause, after_in_parent=self._resume, after_in_child=self._start_afresh
        )

    @contextmanager
    def session(self) -> Iterator[Session]:
        """A connection for the block. Raises `LedgerUnavailable` if the database fails it."""
        if (current := self._current) is not None:
            yield current
            return
        with self._slots:
            session = self._thread.session = self._take()
            try:
                yield session
            except BaseException as error:
                self._discard(session)
                if not isinstance(error, Error) or isinstance(error, _OUR_OWN_FAULTS):
                    raise
                self.close()  # After a restart the idle ones are dead too, and each would fail a call.
                raise LedgerUnavailable(str(error)) from error
            else:
                self._idle.append(session)
            finally:
                self._thread.session = None

    def close(self) -> None:
        """Close the connections that are not in use."""
        with suppress(IndexError):
            while True:
                self._discard(self._idle.pop())

    @property
    def is_on_a_server(self) -> bool:
        return bool(self._all) and not self._is_sqlite

    @property
    def _current(self) -> Session | None:
        return getattr(self._thread, "session", None)

    def _take(self) -> Session:
        with suppress(IndexError):
            return self._idle.pop()
        session = Session(_clone(connections[write_alias()]), own=True)
        self._all.add(session)
        self._is_sqlite = session.vendor == "sqlite"
        return session

    def _discard(self, session: Session) -> None:
        session.close()
        self._all.discard(session)

    def _pause(self) -> None:
        # SQLite tracks its file locks in memory, and a child must not inherit a connection's share of that.
        if self._is_sqlite and self._current is None:
            self._forking.acquire()
            for _ in range(self._size):
                self._slots.acquire()
            self.close()
            self._thread.paused = True

    def _resume(self) -> None:
        if getattr(self._thread, "paused", False):
            self._thread.paused = False
            self._slots.release(self._size)
            self._forking.release()

    def _start_afresh(self) -> None:
        _inherited.extend(self._all)
        self._all = set()
        self._idle: list[Session] = []
        self._slots = threading.Semaphore(self._size)
        self._forking = threading.Lock()
        self._thread = threading.local()


def _clone(project: BaseDatabaseWrapper) -> BaseDatabaseWrapper:
    options = _DEFAULT_OPTIONS.get(project.vendor, {}) | project.settings_dict["OPTIONS"]
    for unwanted in ("pool", "server_side_binding", "prepare_threshold", "isolation_level"):
        options.pop(unwanted, None)
    if project.vendor == "sqlite":
        options["transaction_mode"] = "IMMEDIATE"
    elif project.vendor == "mysql":
        options["charset"] = "utf8mb4"  # As its tables are.
    overrides = {"OPTIONS": options, "AUTOCOMMIT": True, "CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": False}
    backend: type = type(project)
    clone: BaseDatabaseWrapper = _unlogged(backend)(project.settings_dict | overrides, _ALIAS)
    clone.inc_thread_sharing()
    return clone


@cache
def _unlogged(backend: type) -> type:
    """With DEBUG on, Django would keep the last 9,000 statements, payloads and all."""
    return type("LedgerConnection", (backend,), {"queries_logged": False})


shared = Pool(_MOST)
heartbeat = Pool(1)


def session(pool: Pool = shared) -> AbstractContextManager[Session]:
    """The connection on which the ledger should work now: one of its own, unless it must be the caller's."""
    if pool.is_on_a_server and not _joined.get():
        return pool.session()
    project = connections[write_alias()]
    if _joined.get() or (project.vendor == "sqlite" and _is_only_way_in(project)):
        return nullcontext(Session(project, own=False))
    return pool.session()


def _is_only_way_in(sqlite: Any) -> bool:
    """A second connection would wait for this thread's own lock, or would open another database."""
    return bool(sqlite.in_atomic_block or sqlite.is_in_memory_db())


@contextmanager
def joined() -> Iterator[None]:
    """Do the block's ledger calls on the caller's connection, and so in its transaction."""
    token = _joined.set(True)
    try:
        yield
    finally:
        _joined.reset(token)
