"""Prepared statements, which halve PostgreSQL's work for the writes that every job makes."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

_REPLAN_AFTER = 2.0
_ONLY_WHEN_ASKED = 2**31


class PreparedCursor:
    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self._errors = connection.wrap_database_errors
        self._new_cursor = partial(connection.Database.Cursor, connection.connection)  # type: ignore[attr-defined]
        self._cursors: dict[str, tuple[Any, str]] = {}
        self._planned_at = time.monotonic()
        connection.connection.prepare_threshold = _ONLY_WHEN_ASKED

    @classmethod
    def on(cls, connection: BaseDatabaseWrapper) -> "PreparedCursor | None":
        """None unless psycopg 3 talks to the server itself. Behind a pooler, no state may be kept."""
        if connection.Database.__name__ != "psycopg":  # type: ignore[attr-defined]
            return None
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_backend_pid()")
            # A pooler makes up the process id that it announces to its clients.
            is_direct = cursor.fetchone()[0] == connection.connection.info.backend_pid
        return cls(connection) if is_direct else None

    def execute(self, sql: str, params: Sequence[Any]) -> Any:
        with self._errors:
            # A cursor keeps its adapters for as long as it is given the very same string.
            cursor, sql = self._cursors.get(sql) or self._cursors.setdefault(sql, (self._new_cursor(), sql))
            # A plan that was made for an almost empty table must not outlive the start of a burst.
            if time.monotonic() - self._planned_at > _REPLAN_AFTER:
                self._planned_at = time.monotonic()
                self._new_cursor().execute("DISCARD PLANS")
            return cursor.execute(sql, params, prepare=True)
