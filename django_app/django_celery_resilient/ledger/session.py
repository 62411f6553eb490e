"""Statements on one connection.

The few that every job pays for are written as SQL, which costs a fifth of what the ORM does.
All others go through `Session.rows`.
"""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

from django.db import Error, connections, models, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from django.db.models.constants import OnConflict
from django.utils.functional import cached_property  # The standard one holds a lock, which a fork inherits.

from django_celery_resilient import conf, times
from django_celery_resilient.ledger.deadlines import Deadline
from django_celery_resilient.ledger.psycopg_internals import Answer, Prepared

M = TypeVar("M", bound=models.Model)

BATCH = 500
"""How many rows one transaction of bulk work changes."""

_BYTES_A_STATEMENT = 500_000
_SLOWEST_BYTES_A_SECOND = 1_000_000
_MOST_PREPARED_ROWS = 32
_UPDATE_FIRST = """UPDATE "resilient_job" SET {change} WHERE "id" = ANY(ARRAY(
        SELECT "id" FROM (
            SELECT "id", SUM(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS before
            FROM (SELECT "id", COALESCE(OCTET_LENGTH("message"), 0) AS size {locking}) AS locked
        ) AS sized WHERE before < {most}
    )) RETURNING {columns}"""
_FOR_EACH = """SELECT given.number, found.* FROM unnest({arrays}) WITH ORDINALITY AS given ({names}, number),
    LATERAL ({sql}) AS found"""
_NAME = re.compile(r"\{(\w+)\}")
_PREFIXED_ID = {
    "postgresql": '%s::text || RIGHT("id"::text, 12)',
    "mysql": 'CONCAT(%s, RIGHT("id", 12))',
    "sqlite": '%s || SUBSTR("id", -12)',
}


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
        self._deadline: Deadline | None = None
        self._timeout = 0.0

    @property
    def alias(self) -> str:
        """The name under which the ORM finds this connection in this thread."""
        if self.own:
            connections[self.connection.alias] = self.connection
        return self.connection.alias

    def rows(self, model: type[M]) -> models.QuerySet[M]:
        return models.QuerySet(model, using=self.alias)

    def unlocked_rows(self, model: type[M]) -> models.QuerySet[M]:
        return self.unlocked(self.rows(model))

    def unlocked(self, rows: models.QuerySet[M]) -> models.QuerySet[M]:
        """Rows to lock, passing over those that another transaction has locked."""
        return rows.select_for_update(skip_locked=self.connection.features.has_select_for_update_skip_locked)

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
        if epoch is None:
            return None
        return self.connection.ops.adapt_datetimefield_value(times.moment(epoch))

    def epoch(self, stored: datetime | str | None) -> float | None:
        """A time as SQL returned it."""
        when = datetime.fromisoformat(stored) if isinstance(stored, str) else stored
        if when and not when.tzinfo and self.connection.timezone:
            when = when.replace(tzinfo=self.connection.timezone)
        return times.epoch(when)

    @property
    def prefixed_id(self) -> str:
        """SQL for a parameter followed by the last twelve digits of the row's id."""
        return _PREFIXED_ID[self.vendor]

    def set_timeout(self, seconds: float) -> None:
        """Connect, and from now on give up on any statement or commit that takes longer."""
        self._timeout = seconds
        self.connection.ensure_connection()
        if self.vendor == "postgresql":  # MySQL's drivers have options for it, and SQLite has no server.
            self._deadline = Deadline(self.connection.connection.fileno())
            self.connection.execute_wrappers.append(self._with_deadline)

    def start_deadline(self, more: float = 0) -> None:
        if self._deadline:
            self._deadline.ends_at = max(self._deadline.ends_at or 0, time.monotonic() + self._timeout + more)

    def stop_deadline(self) -> None:
        if self._deadline:
            self._deadline.ends_at = None

    def execute(self, sql: str, params: Sequence[Any] = ()) -> CursorWrapper:
        self._cursor.execute(sql.replace('"', "`") if self.vendor == "mysql" else sql, params)
        return self._cursor

    def execute_often(self, sql: str, params: Sequence[Any]) -> CursorWrapper | Answer:
        """Execute one of the few statements whose text never changes, prepared if that is possible."""
        self.start_deadline()
        return self._prepared.execute(sql, params) if self._prepared else self.execute(sql, params)

    def select(self, sql: str, given: Mapping[str, Any]) -> Sequence[Any]:
        """Run a query whose parameters are names in braces."""
        text, names = _positional(sql)
        return self.execute_often(text, [given[name] for name in names]).fetchall()

    def for_each(self, sql: str, given: Mapping[str, Any], **varying: list[str]) -> list[Sequence[Any]]:
        """`select` once for each place in the `varying` lists. On PostgreSQL that is one statement."""
        places = [dict(zip(varying, values, strict=True)) for values in zip(*varying.values(), strict=True)]
        if self.vendor != "postgresql" or not places:
            return [self.select(sql, {**given, **place}) for place in places]
        found: list[Any] = [[] for _ in places]
        for number, *row in self.select(_lateral(sql, tuple(varying)), {**given, **varying}):
            found[number - 1].append(row)
        return found

    def index_hint(self, name: str) -> str:
        """What follows a table's name to make MySQL use an index, however stale its statistics."""
        return f"FORCE INDEX ({name})" if self.vendor == "mysql" else ""

    def overwrite(self, rows: Sequence[Row]) -> None:
        """Insert or overwrite small rows that share their model and columns."""
        for start in range(0, len(rows), _MOST_PREPARED_ROWS):
            batch = rows[start : start + _MOST_PREPARED_ROWS]
            head, marks, tail = self._parts(batch[0])
            values = ", ".join([f"({marks})"] * len(batch))
            self.execute_often(
                f"{head} VALUES {values} {tail}", [each for row in batch for each in row.values.values()]
            )

    def insert_missing(self, model: type[models.Model], rows: Sequence[Mapping[str, Any]]) -> None:
        """Insert the rows, which share their columns, except those whose keys are there already."""
        for batch, size in self._statements(rows):
            self.start_deadline(size / _SLOWEST_BYTES_A_SECOND)
            if self.vendor == "postgresql":
                self.execute_often(_insert_from_json(model, tuple(batch[0])), [as_json(batch)])
                continue
            head, marks, _ = self._parts(Row(model, batch[0]))
            first = next(iter(batch[0]))
            # INSERT IGNORE would also pass over a row that breaks a constraint.
            on_mysql = f'ON DUPLICATE KEY UPDATE "{first}" = "{first}"'
            tail = on_mysql if self.vendor == "mysql" else "ON CONFLICT DO NOTHING"
            values = ", ".join([f"({marks})"] * len(batch))
            self.execute(f"{head} VALUES {values} {tail}", [value for row in batch for value in row.values()])

    def insert_or_lock(self, row: Row) -> None:
        """Insert the row, whose first column is its key, or lock the one that has that key."""
        (head, marks, _), key = self._parts(row), next(iter(row.values))
        on_mysql = f'ON DUPLICATE KEY UPDATE "{key}" = "{key}"'
        elsewhere = f'ON CONFLICT ("{key}") DO UPDATE SET "{key}" = EXCLUDED."{key}"'
        tail = on_mysql if self.vendor == "mysql" else elsewhere
        self.execute(f"{head} VALUES ({marks}) {tail}", list(row.values.values()))

    def update_first_unlocked(
        self, first: Statement, change: Statement, columns: tuple[str, ...], most_bytes: int
    ) -> list[Any]:
        """Lock and change the jobs that `first` selects, and return their `columns`.

        `first` is a condition with its order and limit. Fewer are taken if their messages exceed
        `most_bytes`.
        """
        listed = _listed(columns)
        locks = self.connection.features.has_select_for_update_skip_locked
        locking = f'FROM "resilient_job" WHERE {first.sql}{" FOR UPDATE SKIP LOCKED" if locks else ""}'
        if self.vendor == "postgresql":
            sql = _UPDATE_FIRST.format(change=change.sql, locking=locking, most=most_bytes, columns=listed)
            return list(self.execute_often(sql, [*change.params, *first.params]).fetchall())
        with self.atomic():
            found = self.execute(
                f'SELECT "id", COALESCE(LENGTH("message"), 0) {locking}', first.params
            ).fetchall()
            before = accumulate((size for _, size in found), initial=0)
            if not (ids := [pk for (pk, _), size in zip(found, before, strict=False) if size < most_bytes]):
                return []
            chosen = f'WHERE "id" IN ({marks(ids)})'
            self.execute(f'UPDATE "resilient_job" SET {change.sql} {chosen}', [*change.params, *ids])
            return list(self.execute(f'SELECT {listed} FROM "resilient_job" {chosen}', ids).fetchall())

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

    @contextmanager
    def skipping_locked(self, where: Statement) -> Iterator[Statement]:
        """The condition for an update in the block, less the jobs that another transaction has locked."""
        locking = f'SELECT "id" FROM "resilient_job" WHERE {where.sql} FOR UPDATE SKIP LOCKED'
        if self.vendor == "postgresql":
            yield Statement(f'"id" = ANY(ARRAY({locking}))', where.params)
        elif self.vendor == "mysql":
            with self.atomic():
                ids = self.among([job_id for (job_id,) in self.execute(locking, where.params).fetchall()])
                yield Statement(f'"id" {ids.sql}', ids.params)
        else:
            yield where

    def update_each(self, update: Statement, ids: Statement, *followers: Statement) -> int:
        """Update and count jobs. In the same commit, run each of `followers` on those that were updated.

        A follower ends with the column that holds a job's id. `ids` selects those ids after the update.
        """
        if not followers:
            return int(self.execute_often(*update).rowcount)
        if self.vendor == "postgresql":
            others = [*(f"{each.sql} IN (TABLE won)" for each in followers), "SELECT 1 FROM won"]
            values = [value for each in (update, *followers) for value in each.params]
            sql = _chained(f'{update.sql} RETURNING "id"', others)
            return int(self.execute_often(sql, values).rowcount)
        with self.atomic():
            count = int(self.execute(*update).rowcount)
            # As a list, because MariaDB would scan the whole table for a subquery.
            if updated := [job_id for (job_id,) in self.execute(*ids).fetchall()]:
                among = self.among(updated)
                for sql, params in followers:
                    self.execute(f"{sql} {among.sql}", [*params, *among.params])
        return count

    def among(self, values: list[Any]) -> Statement:
        """The test that a column has one of the values, which are ids or tokens in hexadecimal.

        On PostgreSQL its text never changes.
        """
        if self._prepared:
            return Statement("= ANY(%s)", [f"{{{','.join(map(str, values))}}}"])
        return Statement(f"IN ({marks(values) or 'NULL'})", values)

    def set_by_id(self, column: str, values: Mapping[str, bytes]) -> Statement | None:
        """The assignment that gives each of these jobs its own value, and leaves other jobs theirs."""
        if not values:
            return None
        if self.vendor == "postgresql":
            own = '(%s::bytea[])[ARRAY_POSITION(%s::uuid[], "id")]'
            return Statement(f'"{column}" = COALESCE({own}, "{column}")', [[*values.values()], [*values]])
        cases = f'CASE "id"{" WHEN %s THEN %s" * len(values)} ELSE "{column}" END'
        return Statement(f'"{column}" = {cases}', [each for pair in values.items() for each in pair])

    def close(self) -> None:
        if self._deadline:
            self._deadline.close()
        for cursor in ("_cursor", "_prepared"):
            self.__dict__.pop(cursor, None)
        with suppress(Error):
            self.connection.close()

    def _with_deadline(self, execute: Callable[..., Any], *args: Any) -> Any:
        self.start_deadline()
        return execute(*args)

    @cached_property
    def _cursor(self) -> CursorWrapper:
        return connections[self.alias].cursor()

    @cached_property
    def _prepared(self) -> Prepared | None:
        return Prepared.on(connections[self.alias]) if self.own and self.vendor == "postgresql" else None

    def _statements(self, rows: Sequence[Mapping[str, Any]]) -> Iterator[tuple[list[Mapping[str, Any]], int]]:
        """Split rows into batches that fit any database's limits on a statement, each with its size."""
        batch: list[Mapping[str, Any]] = []
        size = 0
        for row in rows:
            more = len(row.get("message") or b"") + len(row.get("arguments") or "") + 1000
            if batch and size + more > _BYTES_A_STATEMENT:
                yield batch, size
                batch, size = [], 0
            batch.append(row)
            size += more
        if batch:
            yield batch, size

    def _parts(self, row: Row) -> tuple[str, str, str]:
        """An INSERT's text before its values, their placeholders, and its text after them."""
        shape = (self.vendor, row.model, row.unique, *row.values)
        if (parts := _insert_parts.get(shape)) is None:
            ops: Any = self.connection.ops
            changed = [name for name in row.values if name not in row.unique + row.keep]
            parts = _insert_parts[shape] = (
                f'INSERT INTO "{row.model._meta.db_table}" ({_listed(tuple(row.values))})',
                marks(tuple(row.values)),
                ops.on_conflict_suffix_sql([], OnConflict.UPDATE, changed, row.unique) if row.unique else "",
            )
        return parts


_insert_parts: dict[tuple[Any, ...], tuple[str, str, str]] = {}


@cache
def _listed(columns: tuple[str, ...]) -> str:
    return ", ".join(f'"{name}"' for name in columns)


@cache
def _insert_from_json(model: type[models.Model], columns: tuple[str, ...]) -> str:
    table, listed = model._meta.db_table, _listed(columns)
    rows = f'json_populate_recordset(NULL::"{table}", %s::json)'
    return f'INSERT INTO "{table}" ({listed}) SELECT {listed} FROM {rows} ON CONFLICT DO NOTHING'


def _as_postgresql_text(value: object) -> str:
    return f"\\x{value.hex()}" if isinstance(value, bytes) else str(value)


as_json = json.JSONEncoder(default=_as_postgresql_text, ensure_ascii=False).encode
"""Rows as one parameter for PostgreSQL. One for each value would cost several times as much to bind."""


@cache
def _positional(sql: str) -> tuple[str, list[str]]:
    return _NAME.sub("%s", sql), _NAME.findall(sql)


@cache
def _lateral(sql: str, varying: tuple[str, ...]) -> str:
    inner = _NAME.sub(lambda name: f'given."each_{name[1]}"' if name[1] in varying else name[0], sql)
    arrays = ", ".join(f"{{{name}}}::text[]" for name in varying)
    return _FOR_EACH.format(arrays=arrays, names=", ".join(f'"each_{name}"' for name in varying), sql=inner)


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
