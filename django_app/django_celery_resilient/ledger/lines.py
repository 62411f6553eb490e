"""Ordered lines: each job's position in its line, and whose turn it is.

A line's first job, by position, has the turn. Claiming it makes its position negative, so that it stays first
through its retries, even if a job that was sent before it is committed only later. Closing a job clears its
position. So the turn is read from the jobs themselves, and nothing has to hand it on.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from celery_resilient.core import clock
from celery_resilient.core.states import State
from celery_resilient.policy import Policy
from django_celery_resilient.ledger.session import Session

TAKE_TURN = '"position" = -ABS("position")'

_IN_LINE = 'FROM "resilient_job" {index} WHERE "line" = {{line}} AND "position" IS NOT NULL'
_LAST = f'SELECT "position" {_IN_LINE} ORDER BY "position" DESC LIMIT 1'
_FIRST = f"""SELECT "id", "state", "lane", "tenant_key", "due_at" {_IN_LINE} {{alive}}
    ORDER BY "position", "id" LIMIT 1"""


class First(NamedTuple):
    """The job whose turn it is."""

    id: str
    state: str
    lane: str
    tenant_key: str
    due_at: float | None


def position_at(moment: float) -> int:
    return int(moment * 1_000_000)


def next_positions(db: Session, lines: Sequence[str]) -> list[int]:
    """A position at the end of each line: after every visible job, whatever the senders' clocks say."""
    sql = _LAST.format(index=db.index_hint("resilient_job_line"))
    distinct, now = list(dict.fromkeys(lines)), position_at(clock.now())
    found = db.for_each(sql, {}, line=distinct)
    last = {line: abs(rows[0][0]) if rows else 0 for line, rows in zip(distinct, found, strict=True)}
    positions = []
    for line in lines:
        last[line] = max(last[line] + 1, now)
        positions.append(last[line])
    return positions


def place(db: Session, new_rows: Sequence[dict[str, Any]]) -> None:
    """Give the ordered jobs among rows that are about to be inserted their positions."""
    if ordered := [row for row in new_rows if row["line"] and row["message"] is not None]:
        for row, position in zip(ordered, next_positions(db, [row["line"] for row in ordered]), strict=True):
            row["position"] = position


def firsts(db: Session, lines: list[str], policy: Policy) -> dict[str, First]:
    """The job that has the turn in each line that has one."""
    alive = f"""AND "state" <> '{State.DEAD}'""" if policy.after_dead_letter == "continue" else ""
    found = db.for_each(_FIRST.format(index=db.index_hint("resilient_job_line"), alive=alive), {}, line=lines)
    return {
        line: First(str(pk).replace("-", ""), state, lane, tenant_key, db.epoch(due_at))
        for line, rows in zip(lines, found, strict=True)
        for pk, state, lane, tenant_key, due_at in rows
    }
