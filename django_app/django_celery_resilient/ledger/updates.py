"""Turns a row of the table of transitions into an UPDATE. Only `transitions` uses it.

An update matches only jobs in the transition's source states, and clears the columns that its target lacks.
"""

from functools import cache
from typing import Any

from django.db.models import QuerySet

from celery_resilient.core import clock, states
from celery_resilient.core.states import COLUMNS, State
from django_celery_resilient import times
from django_celery_resilient.ledger.session import Session, Statement
from django_celery_resilient.models import Job

_WITH_A_TOKEN = [state for state, columns in COLUMNS.items() if "token" in columns.required]


def of_queryset(transition: str, target: State, jobs: QuerySet[Job], **changes: Any) -> int:
    """Move the jobs through the ORM, and count them."""
    cleared = dict.fromkeys(_cleared(target))
    movable = jobs.filter(state__in=states.sources(transition, target))
    return movable.update(state=target, updated_at=times.now(), **cleared | changes)


def by_token(
    db: Session,
    transition: str,
    target: State,
    where: Statement,
    changes: dict[str, Any],
    expressions: str = "",
    last: Statement | None = None,
) -> Statement:
    """The SQL that moves the jobs whose tokens `where` checks.

    `expressions` and `last` are further assignments, and only `last` has parameters.
    """
    head, values = assignments(target, tuple(changes), expressions), list(changes.values())
    if last:
        head, values = f"{head}, {last.sql}", [*values, *last.params]
    sql = f'UPDATE "resilient_job" SET {head} WHERE {where.sql}{_from_sources(transition, target)}'
    return Statement(sql, [db.time(clock.now()), *values, *where.params])


@cache
def assignments(target: State, columns: tuple[str, ...], expressions: str = "") -> str:
    """A SET list, whose parameters are the time and then a value for each of `columns`."""
    given = [f'"{name}" = %s' for name in ("updated_at", *columns)]
    cleared = [f'"{name}" = NULL' for name in _cleared(target) if name not in columns]
    # The expressions come first, because MySQL would let them see the new values.
    return ", ".join(filter(None, [expressions, f""""state" = '{target}'""", *given, *cleared]))


def _cleared(target: State) -> tuple[str, ...]:
    """A job that closes also leaves its line."""
    return COLUMNS[target].empty + (("position",) if target in states.CLOSED else ())


@cache
def _from_sources(transition: str, target: State) -> str:
    """The condition that a job with a token is in one of the transition's source states.

    Written as exclusions, because a planner may prefer an index on the state to the primary key.
    """
    sources = states.sources(transition, target)
    return "".join(f""" AND "state" <> '{state}'""" for state in _WITH_A_TOKEN if state not in sources)
