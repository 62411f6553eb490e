"""Prepared statements, for the few that every job makes.

They halve PostgreSQL's work. Sent below psycopg's cursor, they also halve Python's. This is the only module
that uses names which psycopg does not document.
"""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from django.db.backends.base.base import BaseDatabaseWrapper

_PLANNER_SETTINGS = (
    # A queue's statistics are always out of date, and would have each claim sort the whole backlog.
    *("enable_seqscan = off", "enable_bitmapscan = off", "jit = off"),
    # A statement with an array would be planned for each call. So states must be written into the SQL.
    "plan_cache_mode = force_generic_plan",
)
_REPLAN_AFTER = 2.0
_USES_BEFORE_REPLANNING = 20


class Answer(NamedTuple):
    """As much of a cursor as these statements need."""

    rowcount: int
    rows: Sequence[tuple[Any, ...]] = ()

    def fetchall(self) -> Sequence[Any]:
        return self.rows


class Prepared:
    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        from psycopg import adapt, errors, generators

        self._errors, self._connection = connection.wrap_database_errors, connection.connection
        self._adapter = adapt.Transformer(self._connection)
        self._text, self._binary = adapt.PyFormat.TEXT, adapt.PyFormat.BINARY
        self._results_of, self._error_in = generators.execute, errors.error_from_result
        self._names: dict[str, bytes] = {}
        self._planned_at, self._uses = time.monotonic(), 0
        with self._errors:
            self._connection.execute("; ".join(f"SET {each}" for each in _PLANNER_SETTINGS))

    @classmethod
    def on(cls, connection: BaseDatabaseWrapper) -> "Prepared | None":
        """The connection's prepared statements.

        None unless psycopg 3 talks to the server itself. Behind a pooler, no state may be kept.
        """
        if connection.Database.__name__ != "psycopg":  # type: ignore[attr-defined]
            return None
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_backend_pid()")
            # A pooler makes up the process id that it announces to its clients.
            is_direct = cursor.fetchone()[0] == connection.connection.info.backend_pid
        return cls(connection) if is_direct else None

    def execute(self, sql: str, params: Sequence[Any]) -> Answer:
        adapter, libpq = self._adapter, self._connection.pgconn
        with self._errors:
            self._renew_plans()
            name = self._names.get(sql) or self._prepare(sql, len(params))
            formats = [self._binary if type(value) is bytes else self._text for value in params]
            libpq.send_query_prepared(name, adapter.dump_sequence(params, formats), adapter.formats)
            [result] = self._connection.wait(self._results_of(libpq))
            if result.error_message:
                raise self._error_in(result)
            if not result.ntuples:
                return Answer(result.command_tuples)
            adapter.set_pgresult(result)
            return Answer(result.ntuples, adapter.load_rows(0, result.ntuples, tuple))

    def _prepare(self, sql: str, count: int) -> bytes:
        name = f"resilient_{len(self._names)}"
        numbered = sql % tuple(f"${number + 1}" for number in range(count))
        self._connection.execute(f"PREPARE {name} AS {numbered}")
        return self._names.setdefault(sql, name.encode())

    def _renew_plans(self) -> None:
        """A plan that was made for an almost empty table must not outlive the start of a burst."""
        self._uses += 1
        if self._uses > _USES_BEFORE_REPLANNING and time.monotonic() - self._planned_at > _REPLAN_AFTER:
            self._planned_at, self._uses = time.monotonic(), 0
            self._connection.execute("DISCARD PLANS")
