"""One query that tells an idle worker all that is due, and the upkeep that it may call for."""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from celery_resilient.core.decision import Reason
from celery_resilient.core.records import UNTOLD, Agenda
from django_celery_resilient import conf, mail, times
from django_celery_resilient.ledger import circuits, gates, pruning
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.dispatch import put_back, take
from django_celery_resilient.ledger.lanes import prefix_of, untold_lane
from django_celery_resilient.models import DeadLetter
from django_celery_resilient.operations import batches, letters

__all__ = ["agenda", "attend", "put_back", "take", "welcome"]

_ROLLING_DEPLOY = 3600
_PRUNE_SLACK = 10
"""Rows come due as steadily as they were made. Letting them gather makes one page of many small deletes."""


class Duty(NamedTuple):
    next_due: str
    """SQL for the time at which it is next due, or NULL. It must be answered from an index."""
    attend: Callable[[], object]
    """One bounded round, safe to run on several workers at once."""
    slack: float = 0
    """Seconds to let pass after that time."""
    wanted: Callable[[], bool] = lambda: True


def _earliest_job(state: str) -> str:
    return f"""SELECT MIN("due_at") FROM "resilient_job" WHERE "state" = '{state}'"""


def _pruning(oldest: str, page: Callable[[], int], keep: float = 0) -> Duty:
    return Duty(oldest, partial(pruning.for_a_turn, page), keep + _PRUNE_SLACK)


DUTIES = {
    "breakers": Duty('SELECT MIN("due_at") FROM "resilient_circuit"', circuits.attend),
    "pauses": Duty('SELECT MIN("until") FROM "resilient_pause"', gates.end_pauses),
    "deadlines": Duty(_earliest_job("held"), gates.release_overdue),
    "batches": Duty('SELECT MIN("due_at") FROM "resilient_batch"', batches.attend),
    "mail": Duty(mail.NEXT_DUE, mail.attend, wanted=mail.is_wanted),
    "prune audit": _pruning(
        'SELECT MIN("created_at") FROM "resilient_action"', pruning.prune_audit_page, conf.KEEP_AUDIT
    ),
    **{
        f"prune {state}": _pruning(_earliest_job(state), partial(pruning.prune_page, state))
        for state in pruning.CLOSED
    },
}

# PostgreSQL and SQLite would read every waiting job to group by lane, so they hop from lane to lane.
_HOP_LANES = """WITH RECURSIVE lanes (name) AS (
        SELECT MIN("lane") FROM "resilient_job" WHERE "lane" IS NOT NULL
        UNION ALL
        SELECT (SELECT MIN("lane") FROM "resilient_job" WHERE "lane" > name) FROM lanes WHERE name IS NOT NULL
    )
    SELECT name, (SELECT MIN("due_at") FROM "resilient_job" WHERE "lane" = name), 0.0
    FROM lanes WHERE name IS NOT NULL"""
_GROUP_LANES = (
    'SELECT "lane", MIN("due_at"), 0.0 FROM "resilient_job" WHERE "lane" IS NOT NULL GROUP BY "lane"'
)
_REVISION = """SELECT '', NULL, "value" FROM "resilient_counter" WHERE "name" = 'revision'"""


def agenda(app: str) -> Agenda:
    with session() as db:
        duties = (
            f"SELECT '{name}', ({duty.next_due}), 0.0" for name, duty in DUTIES.items() if duty.wanted()
        )
        parts = [_GROUP_LANES if db.vendor == "mysql" else _HOP_LANES, *duties, _REVISION]
        rows = db.execute(" UNION ALL ".join(parts)).fetchall()
        due = {name: epoch for name, when, _ in rows if (epoch := db.epoch(when)) is not None}
    revision = int(max(value for *_, value in rows))
    duties_due = {name: when + DUTIES[name].slack for name, when in due.items() if name in DUTIES}
    if (untold := due.pop(untold_lane(app), None)) is not None:
        duties_due[UNTOLD] = untold - conf.KEEP_CLOSED
    return Agenda(
        revision, {name: when for name, when in due.items() if name.startswith(prefix_of(app))}, duties_due
    )


def attend(duty: str) -> None:
    DUTIES[duty].attend()


def welcome(app: str, tasks: Collection[str], queues: Collection[str]) -> None:
    with session() as db:
        lately = times.now(-_ROLLING_DEPLOY)
        unregistered = db.rows(DeadLetter).filter(
            status=DeadLetter.Status.OPEN,
            reason=Reason.UNREGISTERED,
            died_at__gt=lately,
            created_at__gt=lately,
        )
        runnable = unregistered.filter(app=app, task_name__in=tasks, queue__in=queues, job__revoked=False)
        letters.readmit(runnable.exclude(job__expires_at__lte=times.now()))
