"""Which connection the ledger works on: the caller's, or in a worker one of the ledger's own.

Its own are kept open, bounded in number and safe across forks. They are not listed in `DATABASES`, so Celery
does not close them around each task, and a task's dead connection or aborted transaction does not touch them.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from django.db import DataError, Error, IntegrityError, connections, router
from django.db.backends.base.base import BaseDatabaseWrapper

from celery_resilient.ledger import LedgerUnavailable
from django_celery_resilient import conf
from django_celery_resilient.ledger.session import Session
from django_celery_resilient.models import Job

_ALIAS = "celery_resilient"
_MOST = 8
_SHORTEST_TIMEOUT = 10
_OUR_OWN_FAULTS = (DataError, IntegrityError)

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
    def __init__(self, size: int, timeout: Callable[[], float]) -> None:
        self._size, self._timeout = size, timeout
        self._all: set[Session] = set()
        self.vendor = ""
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
                if session.connection.connection is None:
                    session.set_timeout(self._timeout())
                session.start_deadline()
                yield session
            except BaseException as error:
                self._discard(session)
                if not isinstance(error, Error) or isinstance(error, _OUR_OWN_FAULTS):
                    raise
                self.close()  # After a restart the idle ones are dead too, and each would fail a call.
                raise LedgerUnavailable(str(error)) from error
            else:
                session.stop_deadline()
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
        return bool(self._all) and self.vendor != "sqlite"

    @property
    def is_in_use_here(self) -> bool:
        return self._current is not None

    @property
    def _current(self) -> Session | None:
        return getattr(self._thread, "session", None)

    def _take(self) -> Session:
        with suppress(IndexError):
            return self._idle.pop()
        session = Session(_clone(connections[write_alias()], self._timeout()), own=True)
        self._all.add(session)
        self.vendor = session.vendor
        return session

    def _discard(self, session: Session) -> None:
        session.close()
        self._all.discard(session)

    def _pause(self) -> None:
        # SQLite tracks its file locks in memory, and a child must not inherit a connection's share of that.
        if self.vendor == "sqlite" and self._current is None:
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


def _clone(project: BaseDatabaseWrapper, timeout: float) -> BaseDatabaseWrapper:
    options = _DEFAULT_OPTIONS.get(project.vendor, {}) | project.settings_dict["OPTIONS"]
    for unwanted in ("pool", "server_side_binding", "prepare_threshold", "isolation_level"):
        options.pop(unwanted, None)
    if project.vendor == "sqlite":
        options["transaction_mode"] = "IMMEDIATE"
    elif project.vendor == "mysql":
        options["charset"] = "utf8mb4"  # As its tables are.
        options["read_timeout"] = options["write_timeout"] = math.ceil(timeout)
    overrides = {"OPTIONS": options, "AUTOCOMMIT": True, "CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": False}
    backend: type = type(project)
    clone: BaseDatabaseWrapper = _unlogged(backend)(project.settings_dict | overrides, _ALIAS)
    clone.inc_thread_sharing()
    return clone


@cache
def _unlogged(backend: type) -> type:
    """A subclass of the database backend that logs no query.

    With DEBUG on, Django would keep the last 9,000 statements, payloads and all.
    """
    return type("LedgerConnection", (backend,), {"queries_logged": False})


shared = Pool(_MOST, lambda: max(conf.lease(), _SHORTEST_TIMEOUT))
# A beat that hangs must fail in time for another, on a new connection, to save the lease.
heartbeat = Pool(1, lambda: max(conf.lease() / 5, 0.5))

_uses_own = [False]


def use_own_connections(wanted: bool = True) -> None:
    _uses_own[0] = wanted


def has_own_connections() -> bool:
    return _uses_own[0]


def session(pool: Pool = shared) -> AbstractContextManager[Session]:
    """The connection on which the ledger should work now."""
    may_use_own = _uses_own[0] and not _joined.get()
    if may_use_own and pool.is_on_a_server:
        return pool.session()
    project = connections[write_alias()]
    if may_use_own and not (project.vendor == "sqlite" and _is_only_way_in(project)):
        return pool.session()
    return _callers(project)


def is_own_postgresql() -> bool:
    """Whether `session` would now give the ledger's own PostgreSQL connection, outside any other call."""
    return _uses_own[0] and not _joined.get() and shared.vendor == "postgresql" and not shared.is_in_use_here


@contextmanager
def _callers(project: BaseDatabaseWrapper) -> Iterator[Session]:
    """The caller's connection, without the `execute_wrapper` guards that the project puts on its own SQL."""
    guards, project.execute_wrappers = project.execute_wrappers, []
    try:
        yield Session(project, own=False)
    except Error:
        # Django replaces a lost connection only between requests, which beat or a command never reaches.
        if project.connection and project.autocommit and not project.is_usable():
            project.close()
        raise
    finally:
        # Connecting may have added some.
        project.execute_wrappers = [each for each in project.execute_wrappers if each not in guards] + guards


def _is_only_way_in(sqlite: Any) -> bool:
    """Whether the ledger must use the caller's SQLite connection.

    A second connection would wait for this thread's own lock, or would open another database.
    """
    return bool(sqlite.in_atomic_block or sqlite.is_in_memory_db())


@contextmanager
def joined() -> Iterator[None]:
    """Do the block's ledger calls on the caller's connection, and so in its transaction."""
    token = _joined.set(True)
    try:
        yield
    finally:
        _joined.reset(token)
