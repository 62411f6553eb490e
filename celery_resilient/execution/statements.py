"""Cancelling the SQL statement that a job is waiting for.

A database goes on with a statement whose client has stopped waiting, and commits it.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from contextvars import ContextVar
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded
from django.conf import settings
from django.db import Error, connections
from django.db.backends.signals import connection_created

logger = logging.getLogger("celery_resilient")

owner: ContextVar[object] = ContextVar("statement_owner", default=None)
"""What the statements of this context belong to. It follows a body into `sync_to_async`."""


class Statement:
    """A statement on one of the project's connections, from when it is sent until it returns."""

    def __init__(self, connection: Any) -> None:
        self.owner, self.thread = owner.get(), threading.get_ident()
        self._connection = connection
        self._lock = threading.Lock()
        self._is_cancelled = self._has_returned = False

    def cancel(self) -> None:
        """Tell the database to stop it. Any thread may call this."""
        with self._lock:
            if not (self._has_returned or self._is_cancelled):
                self._is_cancelled = True
                _cancel(self._connection)

    def finish(self) -> None:
        """Wait for a cancellation under way, so that it cannot hit the next statement."""
        with self._lock:
            self._has_returned = True
        # SQLite's connection is still in order, and closing it would break the caller's open cursor.
        if self._is_cancelled and self._connection.vendor != "sqlite":
            _close(self._connection)


_running: set[Statement] = set()
_this_thread = threading.local()


def running() -> tuple[Statement, ...]:
    return tuple(_running)


def watch() -> None:
    """Keep track of the statements of this thread's connections, and of each that is opened later."""
    if not hasattr(_this_thread, "is_watched"):
        _this_thread.is_watched = True
        connection_created.connect(_install)
        for connection in _own_connections():
            _install(connection)


def discard_connections() -> None:
    """Close this thread's connections, since an interrupt may have left one in the middle of an exchange.

    One that holds a transaction from outside the timed call is left to the owner of that transaction.
    """
    for connection in _own_connections():
        if not connection.in_atomic_block:
            _close(connection)


def _own_connections() -> list[Any]:
    return list(connections.all(initialized_only=True)) if settings.configured else []


def _install(connection: Any, **_kwargs: Any) -> None:
    # The ledger's connections are not in DATABASES. `execute_wrapper()` pops the last entry, so go first.
    if connection.alias in connections and _track not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _track)


def _track(execute: Callable[..., Any], sql: str, params: Any, many: bool, context: dict[str, Any]) -> Any:
    statement = Statement(context["connection"])
    try:
        _running.add(statement)
        return execute(sql, params, many, context)
    except BaseException as error:
        if isinstance(error, SoftTimeLimitExceeded) or not isinstance(error, Exception):
            statement.cancel()
        raise
    finally:
        _running.discard(statement)
        statement.finish()


def _cancel(connection: Any) -> None:
    driver = connection.connection
    try:
        if connection.vendor == "sqlite":
            driver.interrupt()
        elif connection.vendor == "mysql":
            # Its protocol has no cancel request, so a second session ends the first.
            with closing(connection.get_new_connection(connection.get_connection_params())) as second:
                second.cursor().execute("KILL %s", [driver.thread_id()])
        else:
            # psycopg's plain `cancel` holds the GIL for as long as the server takes to answer.
            getattr(driver, "cancel_safe", driver.cancel)()
    except Exception as error:
        logger.warning("A statement on database %r could not be cancelled: %r", connection.alias, error)


def _close(connection: Any) -> None:
    with suppress(Error):
        connection.close()
