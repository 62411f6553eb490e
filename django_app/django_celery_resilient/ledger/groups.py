"""Reading the tenants and lines that have due jobs in a lane, without reading through any one's backlog."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from celery_resilient.core import clock
from celery_resilient.core.lanes import Lane
from celery_resilient.core.states import State
from django_celery_resilient.ledger.session import Session

_FEW = 500
_RUN = 64
_DUE = """FROM "resilient_job" {index} WHERE "state" = '{state}' AND "lane" = {{lane}}
    AND "due_at" <= {{until}}"""
_NEXT = 'SELECT "{column}" {jobs} AND "{column}" > {after} ORDER BY "{column}" LIMIT {rows}'
_HOP = """WITH RECURSIVE hop (name) AS (
        SELECT ({first}) UNION ALL SELECT ({next}) FROM hop WHERE name IS NOT NULL
    ) SELECT name FROM hop WHERE name IS NOT NULL LIMIT {{most}}"""
_OLDEST = 'SELECT "id" {jobs} AND "line" IS NULL ORDER BY "line", "due_at" LIMIT {{most}}'
_OF_A_TENANT = ' AND "tenant_key" = {tenant}'
# With a queue's stale statistics, PostgreSQL would read and sort the whole lane for each seek.
_NO_SORTING = "SELECT " + ", ".join(
    f"set_config('{name}', 'off', true)" for name in ("enable_sort", "enable_incremental_sort", "jit")
)

Reader = Callable[[dict[str, str]], dict[str, list[str]]]


class Groups:
    """A lane's due jobs, by tenant and line. Keys are read round in a circle, from the one after a cursor.

    The caller is in a transaction.
    """

    def __init__(self, db: Session, lane: Lane) -> None:
        self._db = db
        if db.own and db.vendor == "postgresql":
            db.execute_often(_NO_SORTING, ())
        # A queued job is due whatever its sender's clock said.
        self.until = math.inf if lane.state is State.QUEUED else clock.now()
        self._given: dict[str, Any] = {"lane": lane.id, "until": db.time(self.until)}
        self._jobs = _DUE.format(index=db.index_hint("resilient_job_group_turns"), state=lane.state)
        self._few = self._read_if_few(lane) if lane.state is State.WAITING else None

    def tenants(self, cursor: str, most: int) -> list[str]:
        def read(after: dict[str, str]) -> dict[str, list[str]]:
            if self._few is not None:
                return {"": sorted(key for key in self._few if key > after[""])[:most]}
            return self._distinct("tenant_key", self._jobs, after, most)

        return _circle(read, {"": cursor}, most)[""]

    def lines(self, cursors: dict[str, str], most: int) -> dict[str, list[str]]:
        """Up to `most` lines for each tenant in `cursors`."""

        def read(after: dict[str, str]) -> dict[str, list[str]]:
            if (few := self._few) is not None:
                return {key: sorted(line for line in few[key] if line > after[key])[:most] for key in after}
            return self._distinct("line", self._jobs + _OF_A_TENANT, after, most)

        return _circle(read, cursors, most)

    def oldest(self, tenants: list[str], most: int) -> dict[str, list[str]]:
        """The ids of each tenant's first jobs, in a lane that has no lines."""
        sql = _OLDEST.format(jobs=self._jobs + _OF_A_TENANT)
        found = self._db.for_each(sql, self._given | {"most": most}, tenant=tenants)
        return {
            tenant: [str(pk).replace("-", "") for (pk,) in rows]
            for tenant, rows in zip(tenants, found, strict=True)
        }

    def _read_if_few(self, lane: Lane) -> Mapping[str, set[str]] | None:
        """Most waiting jobs are not due, and going from tenant to tenant would pass over them all."""
        jobs = _DUE.format(index=self._db.index_hint("resilient_job_claimable"), state=lane.state)
        rows = self._db.select(
            f'SELECT "tenant_key", "line" {jobs} ORDER BY "due_at" LIMIT {_FEW}', self._given
        )
        few = defaultdict(set)
        for tenant, line in rows:
            few[tenant].add(line)
        return few if len(rows) < _FEW else None

    def _distinct(self, column: str, jobs: str, after: dict[str, str], most: int) -> dict[str, list[str]]:
        """For each tenant in `after`, the column's next values."""
        if self._db.vendor != "postgresql":
            return {tenant: self._in_runs(column, jobs, tenant, key, most) for tenant, key in after.items()}
        first, then = (
            _NEXT.format(column=column, jobs=jobs, after=key, rows=1) for key in ("{after}", "name")
        )
        sql, given = _HOP.format(first=first, next=then), self._given | {"most": most}
        found = self._db.for_each(sql, given, tenant=list(after), after=list(after.values()))
        return {tenant: [key for (key,) in rows] for tenant, rows in zip(after, found, strict=True)}

    def _in_runs(self, column: str, jobs: str, tenant: str, after: str, most: int) -> list[str]:
        """The column's next distinct values for one tenant, read a run of rows at a time.

        MySQL cannot seek an index from within a recursive query, so each seek is a statement.
        """
        sql = _NEXT.format(column=column, jobs=jobs, after="{after}", rows=_RUN)
        keys: list[str] = []
        while len(keys) < most:
            rows = self._db.select(
                sql, self._given | {"tenant": tenant, "after": keys[-1] if keys else after}
            )
            keys += dict.fromkeys(key for (key,) in rows)
            if len(rows) < _RUN:
                break
        return keys[:most]


def _circle(read: Reader, cursors: dict[str, str], most: int) -> dict[str, list[str]]:
    """Read on from each cursor and, where that gives too few keys, from the start up to the cursor."""
    found = read(cursors)
    short = {owner: "" for owner, cursor in cursors.items() if cursor and len(found[owner]) < most}
    for owner, keys in (read(short) if short else {}).items():
        found[owner] = [*found[owner], *(key for key in keys if key <= cursors[owner])][:most]
    return found
