"""Reading a large PostgreSQL table through one wide index, in a time that does not grow with its rows.

The index starts with a few columns that have few values between them (state, task, queue, policy) and ends
with a time and the id. An *index prefix* is one combination of those values. However the columns are
filtered, the answer lies under some of the prefixes, and the rows under each are in order of time. So one
index serves every combination of filters, where the usual way would need an index for each.
"""

from collections.abc import Sequence
from typing import Any

from django.db import connections
from django.db.models import Count, QuerySet
from django.db.models.expressions import RawSQL

Prefix = tuple[str, ...]
Rows = QuerySet[Any, Any]

_SAMPLED_BYTES = 4_000_000

_SKIP_SCAN = """
    WITH RECURSIVE prefix AS (
        (SELECT {columns} FROM {table} WHERE {first} IS NOT NULL ORDER BY {columns} LIMIT 1)
        UNION ALL
        SELECT following.* FROM prefix, LATERAL (
            SELECT {columns} FROM {table} WHERE ({columns}) > ({previous}) AND {first} IS NOT NULL
            ORDER BY {columns} LIMIT 1
        ) following
    ) SELECT * FROM prefix"""

# The sample takes the table's name, so that any queryset reads it in place of the table.
_SAMPLE = "WITH {table} AS (SELECT * FROM {table} TABLESAMPLE SYSTEM ({percent:f}) REPEATABLE (0)) {query}"


def supported(rows: Rows) -> bool:
    return connections[rows.db].vendor == "postgresql"


def find(rows: Rows, columns: Sequence[str]) -> list[Prefix]:
    """Every prefix of the rows' table, at one step down the index each."""
    if not supported(rows):
        return list(rows.order_by().values_list(*columns).distinct())
    sql = _SKIP_SCAN.format(
        table=_table(rows),
        columns=_listed(columns),
        previous=_listed(columns, "prefix."),
        first=_listed(columns[:1]),
    )
    return _fetch(rows, sql, [])


def on_each(
    rows: Rows,
    columns: Sequence[str],
    prefixes: Sequence[Prefix],
    most: int,
    select: str = "*",
    then: str = "",
) -> list[tuple[Any, ...]]:
    """Read the first `most` rows of each prefix, in one query.

    An answer is the prefix's index, then what `select` makes of its rows. `then` orders and limits them all.
    """
    one = rows.filter(**{name: RawSQL(f'prefix."{name}"', ()) for name in columns})[:most]
    inner, params = one.query.get_compiler(rows.db).as_sql()
    arrays = ", ".join(["%s::text[]"] * len(columns))
    sql = f"""
        SELECT prefix.number - 1, answer.*
        FROM unnest({arrays}) WITH ORDINALITY prefix({_listed(columns)}, number),
        LATERAL (SELECT {select} FROM ({inner}) found) answer {then}"""
    return _fetch(rows, sql, [*([prefix[at] for prefix in prefixes] for at in range(len(columns))), *params])


def estimate(rows: Rows, columns: Sequence[str]) -> dict[Prefix, int]:
    """About how many of the rows each prefix has, from a sample of fixed size. Small ones may be missed."""
    grouped = rows.order_by().values_list(*columns).annotate(size=Count("*"))
    inner, params = grouped.query.get_compiler(rows.db).as_sql()
    # Asked apart, because the planner takes a computed share for a tenth of the table, and plans for that.
    [(stored,)] = _fetch(rows, "SELECT pg_relation_size(%s)", [_table(rows)])
    share = _SAMPLED_BYTES / max(stored, _SAMPLED_BYTES)
    found = _fetch(rows, _SAMPLE.format(table=_table(rows), percent=100 * share, query=inner), params)
    return {tuple(prefix): round(size / share) for *prefix, size in found}


def _table(rows: Rows) -> str:
    return f'"{rows.model._meta.db_table}"'


def _listed(columns: Sequence[str], prefix: str = "") -> str:
    return ", ".join(f'{prefix}"{name}"' for name in columns)


def _fetch(rows: Rows, sql: str, params: Sequence[Any]) -> list[Any]:
    with connections[rows.db].cursor() as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall())
