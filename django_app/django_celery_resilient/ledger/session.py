"""Statements on one connection.

The few that every job pays for are written as SQL, which costs a fifth of what the ORM does.
All others go through `Session.rows`.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple, TypeVar

from django.db import Error, connections, models, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from django.db.models.constants import OnConflict
from django.utils.functional import cached_property  # The standard one holds a lock, which a fork inherits.

from django_celery_resilient import conf, times
from django_celery_resilient.ledger.prepared import Answer, Prepared

M = TypeVar("M", bound=models.Model)


class Statement(NamedTuple):
    """SQL with its names in double quotes, on any database."""

    sql: str
    params: Sequence[Any] = ()


class Row(NamedTuple):
    """A row to insert, by column."""

    model: type[models.Model]
    values: Mapping[str, Any]
    unique: tuple[str, ...] = ()
    """If given, a row that is equal in these columns is overwritten."""
    keep: tuple[str, ...] = ()
    """The columns that overwriting leaves alone."""


class Session:
    def __init__(self, connection: BaseDatabaseWrapper, *, own: bool) -> None:
        self.connection = connection
        self.vendor = connection.vendor
        self.own = own
        self._heads: dict[tuple[Any, ...], tuple[str, str, str]] = {}

    @property
    def alias(self) -> str:
        """The name under which the ORM finds this connection in this thread."""
        if self.own:
            connections[self.connection.alias] = self.connection
        return self.connection.alias

    def rows(self, model: type[M]) -> models.QuerySet[M]:
        return models.QuerySet(model, using=self.alias)

    def free_rows(self, model: type[M]) -> models.QuerySet[M]:
        """Rows to lock, passing over those that another transaction has locked."""
        skip = self.connection.features.has_select_for_update_skip_locked
        return self.rows(model).select_for_update(skip_locked=skip)

    @contextmanager
    def atomic(self) -> Iterator[None]:
        outermost = not self.connection.in_atomic_block
        with transaction.atomic(self.alias, savepoint=False):
            if outermost and self.own and self.vendor == "postgresql":
                # A frozen worker must not keep its locks for longer than it keeps its lease.
                self.execute(f"SET LOCAL idle_in_transaction_session_timeout = {int(conf.lease() * 500)}")
            yield

    def time(self, epoch: float | None) -> Any:
        """A time as a parameter."""
        return self.connection.ops.adapt_datetimefield_value(times.moment(epoch))

    def epoch(self, stored: datetime | str | None) -> float | None:
        """A time as SQL returned it."""
        when = datetime.fromisoformat(stored) if isinstance(stored, str) else stored
        if when and not when.tzinfo and self.connection.timezone:
            when = when.replace(tzinfo=self.connection.timezone)
        return times.epoch(when)

    def execute(self, sql: str, params: Sequence[Any] = ()) -> CursorWrapper:
        self._cursor.execute(sql.replace('"', "`") if self.vendor == "mysql" else sql, params)
        return self._cursor

    def execute_often(self, sql: str, params: Sequence[Any]) -> CursorWrapper | Answer:
        """For one of the few statements whose text never changes."""
        return self._prepared.execute(sql, params) if self._prepared else self.execute(sql, params)

    def insert_new(self, model: type[models.Model], rows: Sequence[Mapping[str, Any]]) -> int:
        """Insert the rows, which share their columns, and count those that were not there already."""
        head, marks, tail = self._parts(Row(model, rows[0]), OnConflict.IGNORE)
        values = ", ".join([f"({marks})"] * len(rows))
        params = [value for row in rows for value in row.values()]
        execute = self.execute_often if len(rows) == 1 else self.execute
        return int(execute(f"{head} VALUES {values} {tail}", params).rowcount)

    def fenced(self, fence: Statement, *rows: Row) -> bool:
        """Update or lock one row and, if it matched, insert `rows` in the same commit."""
        if not rows:
            return bool(self.execute_often(*fence).rowcount)
        if self.vendor == "postgresql":
            params = list(fence.params)
            for row in rows:
                params += row.values.values()
            return bool(self.execute_often(_fenced(fence.sql, *map(self._parts, rows)), params).rowcount)
        with self.atomic():
            cursor = self.execute(*fence)
            if not (cursor.fetchone() if cursor.description else cursor.rowcount):
                return False
            for row in rows:
                head, marks, tail = self._parts(row)
                self.execute(f"{head} VALUES ({marks}) {tail}", list(row.values.values()))
        return True

    def update_each(self, update: Statement, ids: Statement, *followers: Statement) -> None:
        """Update jobs and, in the same commit, run each of `followers` on those that were updated.

        A follower ends with the column that holds a job's id. `ids` selects those ids after the update.
        """
        if not followers:
            self.execute_often(*update)
        elif self.vendor == "postgresql":
            sql = _chained(
                f'{update.sql} RETURNING "id"', [f"{each.sql} IN (TABLE won)" for each in followers]
            )
            self.execute_often(sql, [value for each in (update, *followers) for value in each.params])
        else:
            with self.atomic():
                self.execute(*update)
                # As a list, because MariaDB would scan the whole table for a subquery.
                if updated := [job_id for (job_id,) in self.execute(*ids).fetchall()]:
                    among = self.among(updated)
                    for sql, params in followers:
                        self.execute(f"{sql} {among.sql}", [*params, *among.params])

    def among(self, values: list[Any]) -> Statement:
        """The test that a column has one of the values. On PostgreSQL its text never changes."""
        if self._prepared:
            return Statement("= ANY(%s)", [values])
        return Statement(f"IN ({marks(values)})", values)

    def close(self) -> None:
        for cursor in ("_cursor", "_prepared"):
            self.__dict__.pop(cursor, None)
        with suppress(Error):
            self.connection.close()

    @cached_property
    def _cursor(self) -> CursorWrapper:
        return connections[self.alias].cursor()

    @cached_property
    def _prepared(self) -> Prepared | None:
        return Prepared.on(connections[self.alias]) if self.own and self.vendor == "postgresql" else None

    def _parts(self, row: Row, conflict: OnConflict | None = None) -> tuple[str, str, str]:
        """An INSERT's text before its values, their placeholders, and its text after them."""
        shape = (row.model, conflict, row.unique, *row.values)
        if (parts := self._heads.get(shape)) is None:
            ops: Any = self.connection.ops
            conflict = OnConflict.UPDATE if row.unique else conflict
            changed = [name for name in row.values if name not in row.unique + row.keep]
            columns = ", ".join(f'"{name}"' for name in row.values)
            parts = self._heads[shape] = (
                f'{ops.insert_statement(on_conflict=conflict)} "{row.model._meta.db_table}" ({columns})',
                ", ".join(["%s"] * len(row.values)),
                ops.on_conflict_suffix_sql([], conflict, changed, row.unique),
            )
        return parts


@cache
def _fenced(fence: str, *inserts: tuple[str, str, str]) -> str:
    returning = " RETURNING 1" if fence.startswith("UPDATE") else ""
    return _chained(fence + returning, ["{} SELECT {} FROM won {}".format(*parts) for parts in inserts])


def _chained(first: str, others: list[str]) -> str:
    """One statement of PostgreSQL's, in which the others read what the first returns as `won`."""
    between = "".join(f", also{index} AS ({sql})" for index, sql in enumerate(others[:-1]))
    return f"WITH won AS ({first}){between} {others[-1]}"


def marks(values: Sequence[object]) -> str:
    """Placeholders for an IN list."""
    return ", ".join(["%s"] * len(values))
