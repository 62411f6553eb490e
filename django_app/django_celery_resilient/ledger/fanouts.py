"""Steering the children of one step: releasing them, holding them back, cancelling them and clearing up.

The caller has locked the parent's row. Locked children are passed over, so that a parent never waits for one.
"""

from typing import NamedTuple

from django.db.models import Q, QuerySet

from celery_resilient.core.decision import Cause
from celery_resilient.core.states import PENDING, UNFINISHED, State
from django_celery_resilient.ledger import cancelling, transitions
from django_celery_resilient.ledger.session import BATCH, Session
from django_celery_resilient.models import Fanout, Job

UNSUCCESSFUL = (State.DEAD, State.FAILED, State.DISCARDED, State.CANCELLED, State.PUBLISHED)
UNRELEASED = Q(state=State.HELD, waiting_for=Cause.PARENT)

_WINDOW = 2000
"""The most children that are released at a time. It bounds the work of stopping them."""
_ERASED_AT_ONCE = 5000
# Two conditions, so that each is a range of the index that leaves out the unreleased children.
_RELEASED = (
    Q(state__in=[state for state in UNFINISHED if state is not State.HELD]),
    Q(state=State.HELD, waiting_for__in=[cause for cause in Cause if cause is not Cause.PARENT]),
)


class Steered(NamedTuple):
    has_ended: bool = False
    """No child is under way, and none will start."""
    has_moved_jobs: bool = False
    needs_another_look: bool = False


def steer(db: Session, fanout: Fanout, *, parent_is_cancelled: bool) -> Steered:
    if fanout.status == Fanout.Status.ABANDONED:
        return _clear(db, fanout)
    if fanout.total is None:
        return Steered()
    if fanout.status == Fanout.Status.CANCELLING or (parent_is_cancelled and not fanout.compensates):
        return _cancel(db, fanout, force=False)
    # The count comes first, so that a child that fails in between is seen as under way or as failed.
    under_way = _count_released(fanout)
    if not fanout.return_errors and _has_failure(fanout):
        return _hold_back(db, fanout)
    most = min(fanout.concurrency or _WINDOW, _WINDOW)
    if under_way >= most or (most == _WINDOW and under_way > _WINDOW // 2):
        return Steered()
    unreleased = fanout.children.filter(UNRELEASED).order_by("child_number")
    if transitions.release(db, _lock(db, unreleased, most - under_way)):
        return Steered(has_moved_jobs=True)
    is_locked = unreleased.exists()
    return Steered(has_ended=not (under_way or is_locked), needs_another_look=is_locked)


def _count_released(fanout: Fanout) -> int:
    """Count the released children that are unfinished, in one statement so that none is missed."""
    first, second = (fanout.children.filter(each).values("pk") for each in _RELEASED)
    return first.union(second, all=True).count()


def _has_failure(fanout: Fanout) -> bool:
    notifying = fanout.children.filter(state__in=(State.FINISHING, State.UNNOTIFIED))
    return (
        notifying.filter(outcome__in=UNSUCCESSFUL).exists()
        or fanout.children.filter(state__in=UNSUCCESSFUL).exists()
    )


def _hold_back(db: Session, fanout: Fanout) -> Steered:
    """Take back the children that were released and have not started. A replay releases them again."""
    unstarted = {"state__in": PENDING, "started_at": None, "replays": 0, "interruption": None}
    for released in _RELEASED:
        siblings = _lock(db, fanout.children.filter(released, cancel_requested_at=None, **unstarted), _WINDOW)
        transitions.hold_unclaimed(siblings, fanout.gate, Cause.PARENT)
        siblings.exclude(line=None).update(position=None)
    return Steered(has_ended=not _count_released(fanout))


def _cancel(db: Session, fanout: Fanout, *, force: bool) -> Steered:
    """Cancel a page of each kind of unfinished child."""
    left = [
        fanout.children.filter(each, cancelling.cancellable(force=force)) for each in (*_RELEASED, UNRELEASED)
    ]
    moved = sum(cancelling.cancel(_lock(db, some, BATCH), force=force) for some in left)
    has_more = any(some.exists() for some in left)
    return Steered(not (has_more or _count_released(fanout)), bool(moved), has_more)


def _clear(db: Session, fanout: Fanout) -> Steered:
    """Cancel the children that nobody waits for any more, and then erase the results of the others."""
    steered = _cancel(db, fanout, force=True)._replace(has_ended=False)
    if steered.needs_another_look:
        return steered
    if not fanout.keeps_results:
        page = (fanout.erased, fanout.erased + _ERASED_AT_ONCE - 1)
        fanout.children.filter(state=State.SUCCEEDED, waiting_for=None, child_number__range=page).update(
            result=None
        )
        fanout.erased += _ERASED_AT_ONCE
    has_more = not fanout.keeps_results and fanout.erased < (fanout.total or 0)
    fanout.status = Fanout.Status.ABANDONED if has_more else Fanout.Status.CLOSED
    fanout.save(update_fields=["erased", "status"])
    return steered._replace(needs_another_look=has_more)


def _lock(db: Session, jobs: QuerySet[Job], most: int) -> QuerySet[Job]:
    return db.rows(Job).filter(pk__in=list(db.unlocked(jobs).values_list("pk", flat=True)[:most]))
