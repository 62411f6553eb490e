"""The one query that tells a worker all that is due, and the maintenance duties that it may call for."""

from collections.abc import Callable, Collection
from functools import cache, partial
from typing import NamedTuple

from celery_resilient.core.decision import Cause, Reason
from celery_resilient.core.lanes import ANNOUNCE_REVOCATIONS, Agenda, Lane
from celery_resilient.core.records import Interruption
from celery_resilient.core.states import CLAIMABLE, CLOSED, State
from django_celery_resilient import conf, mail, times
from django_celery_resilient.ledger import circuits, gates, pruning, transitions, windows, workflows
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import BATCH, Session
from django_celery_resilient.models import DeadLetter, Job
from django_celery_resilient.operations import batches, letters

_ROLLING_DEPLOY = 3600
_PRUNE_SLACK = 10
"""Rows come due as steadily as they were made. Letting them gather makes one page of many small deletes."""


class Duty(NamedTuple):
    next_due: str
    """SQL for the time at which it is next due, or NULL. It must be answered from an index."""
    perform: Callable[[], object]
    """One bounded round, safe to run on several workers at once. It may return False if it moved no job."""
    slack: float = 0
    """Seconds to let pass after that time."""
    wanted: Callable[[], bool] = lambda: True


def _earliest_job(state: State) -> str:
    return f"""SELECT MIN("due_at") FROM "resilient_job" WHERE "state" = '{state}'"""


def _pruning(oldest: str, page: Callable[[], int], keep: float = 0) -> Duty:
    return Duty(oldest, partial(pruning.for_a_turn, page), keep + _PRUNE_SLACK)


def _rescue_inline() -> None:
    """Take over the jobs of `now()` whose callers have stopped renewing them."""
    with session() as db:
        silent = db.rows(Job).filter(state=State.INLINE, due_at__lte=times.now())
        for pk, token in silent.values_list("pk", "token")[:BATCH]:
            transitions.rescue(pk.hex, str(token), Interruption(Cause.CRASH, "its caller died"))


DUTIES = {
    "breakers": Duty('SELECT MIN("due_at") FROM "resilient_circuit"', circuits.probe_and_ramp),
    "pauses": Duty('SELECT MIN("until") FROM "resilient_pause"', gates.end_pauses),
    "deadlines": Duty(_earliest_job(State.HELD), gates.release_overdue),
    "workflows": Duty(workflows.NEXT_DUE, workflows.attend_due),
    "callers": Duty(_earliest_job(State.INLINE), _rescue_inline),
    "batches": Duty('SELECT MIN("due_at") FROM "resilient_batch"', batches.attend),
    "mail": Duty(mail.NEXT_DUE, mail.attend, wanted=mail.is_wanted),
    "queue mail": Duty(mail.QUEUES_NEXT_DUE, mail.look_at_queues, wanted=mail.is_wanted),
    "prune audit": _pruning(
        'SELECT MIN("created_at") FROM "resilient_action"', pruning.prune_audit_page, conf.KEEP_AUDIT
    ),
    "prune windows": _pruning('SELECT MIN("empty_at") FROM "resilient_rate_window"', windows.prune_page),
    **{
        f"prune {state}": _pruning(_earliest_job(state), partial(pruning.prune_page, state))
        for state in CLOSED
    },
}

# PostgreSQL and SQLite would read every job to group by lane, so they hop from one lane to the next.
_HOP = """{state}_lanes (name) AS (
        SELECT MIN("lane") FROM "resilient_job" WHERE "state" = '{state}'
        UNION ALL
        SELECT (SELECT MIN("lane") FROM "resilient_job" WHERE "state" = '{state}' AND "lane" > name)
        FROM {state}_lanes WHERE name IS NOT NULL
    )"""
_HOPPED_LANES = """SELECT '{state}', name,
        (SELECT MIN("due_at") FROM "resilient_job" WHERE "state" = '{state}' AND "lane" = name), 0.0
    FROM {state}_lanes WHERE name IS NOT NULL"""
_GROUPED_LANES = """SELECT "state", "lane", MIN("due_at"), 0.0 FROM "resilient_job"
    WHERE "state" = '{state}' GROUP BY "state", "lane\""""
_REVOCATIONS = (
    f"""SELECT '{ANNOUNCE_REVOCATIONS}', '', MIN("due_at"), 0.0 FROM "resilient_pending_revocation\""""
)
_REVISION = """SELECT '', '', NULL, "value" FROM "resilient_counter" WHERE "name" = 'revision'"""

_lanes: dict[tuple[str, str], Lane] = {}


def agenda() -> Agenda:
    with session() as db:
        wanted = tuple(name for name, duty in DUTIES.items() if duty.wanted())
        rows = db.execute_often(_agenda_query(db.vendor, wanted), ()).fetchall()
        found = Agenda(int(max(revision for *_, revision in rows)), {}, {})
        for name, lane_id, stored, _ in rows:
            if (due_at := db.epoch(stored)) is None:
                continue
            if not lane_id:
                found.duties[name] = due_at + (DUTIES[name].slack if name in DUTIES else 0)
            elif lane := _lanes.get((name, lane_id)) or _read_lane(db, State(name), lane_id):
                found.lanes[lane] = due_at
    return found


def perform(duty: str) -> bool:
    return DUTIES[duty].perform() is not False


def replay_unregistered(app: str, tasks: Collection[str], queues: Collection[str]) -> None:
    with session() as db:
        lately = times.now(-_ROLLING_DEPLOY)
        unregistered = db.rows(DeadLetter).filter(
            status=DeadLetter.Status.OPEN,
            reason=Reason.UNREGISTERED,
            died_at__gt=lately,
            created_at__gt=lately,
        )
        runnable = unregistered.filter(app=app, task_name__in=tasks, queue__in=queues, job__revoked=False)
        letters.replay_unregistered(runnable.exclude(job__expires_at__lte=times.now()))


@cache
def _agenda_query(vendor: str, duties: tuple[str, ...]) -> str:
    """The SQL that reads the agenda. Each row has a name, a lane, a time and the revision."""
    lanes = [
        (_GROUPED_LANES if vendor == "mysql" else _HOPPED_LANES).format(state=each) for each in CLAIMABLE
    ]
    timers = [f"SELECT '{name}', '', ({DUTIES[name].next_due}), 0.0" for name in duties]
    hops = (
        ""
        if vendor == "mysql"
        else f"WITH RECURSIVE {', '.join(_HOP.format(state=each) for each in CLAIMABLE)} "
    )
    return hops + " UNION ALL ".join([*lanes, *timers, _REVOCATIONS, _REVISION])


def _read_lane(db: Session, state: State, lane_id: str) -> Lane | None:
    jobs = db.rows(Job).filter(state=state, lane=lane_id).order_by("due_at")
    if first := jobs.values_list(*Lane._fields[2:]).first():
        return _lanes.setdefault((state, lane_id), Lane(state, lane_id, *first))
    return None
