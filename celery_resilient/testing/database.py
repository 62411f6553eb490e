"""A worker's view of the database, inside the transaction that Django wraps around a test.

A job runs in autocommit: a failed statement spoils nothing after it, `on_commit` hooks run, and an
async body's threads see what the job has written. Savepoints give it all that, and the test still rolls back.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any
from unittest import mock

from django.db import connections


@contextmanager
def as_in_autocommit() -> Iterator[None]:
    wrapped = {each.alias: each for each in connections.all(initialized_only=True) if each.in_atomic_block}
    create = connections.create_connection

    def wrapped_or_new(alias: str) -> Any:
        return wrapped.get(alias) or create(alias)

    with ExitStack() as stack:
        for connection in wrapped.values():
            stack.enter_context(_Nested(connection).installed())
        stack.enter_context(mock.patch.object(connections, "create_connection", wrapped_or_new))
        yield


class _Nested:
    def __init__(self, connection: Any) -> None:
        self._connection = connection

    @contextmanager
    def installed(self) -> Iterator[None]:
        connection = self._connection
        outside: dict[str, Any] = {"autocommit": True, "in_atomic_block": False, "commit_on_exit": True}
        lists: dict[str, Any] = {"savepoint_ids": [], "atomic_blocks": [], "run_on_commit": []}
        methods: dict[str, Any] = {
            "set_autocommit": self._set_autocommit,
            "commit": self._commit,
            "rollback": self._rollback,
        }
        connection.inc_thread_sharing()
        try:
            with (
                mock.patch.multiple(connection, close=lambda: None, **outside, **lists, **methods),
                connection.execute_wrapper(self._alone),
            ):
                yield
        finally:
            connection.dec_thread_sharing()

    def _set_autocommit(self, autocommit: bool, **_kwargs: Any) -> None:
        connection = self._connection
        connection.autocommit = autocommit
        if autocommit:
            connection.run_and_clear_commit_hooks()
        else:
            self._execute("SAVEPOINT job")

    def _commit(self) -> None:
        self._execute("RELEASE SAVEPOINT job")

    def _rollback(self) -> None:
        self._execute("ROLLBACK TO SAVEPOINT job")
        self._commit()
        self._connection.needs_rollback, self._connection.run_on_commit = False, []

    def _alone(self, execute: Callable[..., Any], *args: Any) -> Any:
        """Run a statement in a savepoint of its own, so that its failure spoils no other.

        PostgreSQL refuses every statement after a failed one, until a rollback.
        """
        if not (self._connection.autocommit and self._connection.vendor == "postgresql"):
            return execute(*args)
        self._execute("SAVEPOINT job")
        try:
            result = execute(*args)
        except BaseException:
            self._rollback()
            raise
        self._commit()
        return result

    def _execute(self, sql: str) -> None:
        # On the driver's own cursor, so that a test that counts queries does not see it.
        with closing(self._connection.create_cursor()) as cursor:
            cursor.execute(sql)
