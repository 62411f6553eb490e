"""Which due jobs may go out to the broker now."""

import logging
from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from uuid import UUID

from django.db.models import F, Sum
from django.db.models.functions import Length

from celery_resilient.core import clock
from celery_resilient.core.identity import Stamp
from celery_resilient.core.message import Message
from celery_resilient.core.records import Outgoing, State
from celery_resilient.core.text import digest
from django_celery_resilient import conf, times
from django_celery_resilient.ledger import controls, gates
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.lanes import BATCH
from django_celery_resilient.ledger.session import Session
from django_celery_resilient.models import Counter, Job, Worker
from django_celery_resilient.models.fleet import ALIVE

logger = logging.getLogger("celery_resilient")

_IN_FLIGHT = 100
_IN_FLIGHT_FOR = 5.0
_LONGEST_UNCLAIMED = 3600
_BYTES_A_BATCH = 32_000_000
_PACE_SLACK = 0.25


def take(lane: str) -> list[Outgoing]:
    with session() as db, db.atomic():
        if (room := _room(db, lane)) <= 0:
            return []
        due = db.free_rows(Job).filter(lane=lane, due_at__lte=times.now()).order_by("due_at")
        due = gates.hold_due(db, due)
        found = list(due.values_list("pk", "deliveries", "policy", Length("message"))[:room])
        if found:
            found = found[: _paced(db, found[0][2], _fitting([size or 0 for *_, size in found]))]
        return _queue(db, [(pk, deliveries) for pk, deliveries, *_ in found])


def _queue(db: Session, jobs: Sequence[tuple[UUID, int]]) -> list[Outgoing]:
    """Mark locked jobs as queued, each with the time at which it goes out again if no worker claims it."""
    by_deliveries = defaultdict(list)
    for job_id, deliveries in jobs:
        by_deliveries[deliveries].append(job_id)
    for deliveries, ids in by_deliveries.items():
        again = times.now(min(conf.lease() * 4 ** min(deliveries, 10), _LONGEST_UNCLAIMED))
        db.rows(Job).filter(pk__in=ids).update(state=State.QUEUED, due_at=again, deliveries=deliveries + 1)
    rows = db.rows(Job).filter(pk__in=[job_id for job_id, _ in jobs])
    columns = rows.values_list("pk", "generation", "replays", "message", F("failures") + F("retries"))
    outgoing = {
        pk: Outgoing(Stamp(pk.hex, generation, bool(replays)), message.with_headers(retries=count))
        for pk, generation, replays, stored, count in columns
        if (message := _readable(pk, stored))
    }
    return [outgoing[job_id] for job_id, _ in jobs if job_id in outgoing]


def put_back(unsent: Sequence[Outgoing]) -> None:
    with session() as db:
        rows = db.rows(Job).filter(pk__in=[item.stamp.job_id for item in unsent], state=State.QUEUED)
        rows.update(state=State.WAITING, due_at=times.now(), deliveries=0)


def _readable(job_id: object, stored: bytes) -> Message | None:
    """A damaged row must not block its lane."""
    try:
        return Message.unpack(stored)
    except Exception:
        logger.exception("The stored message of job %s cannot be read, so the job stays queued", job_id)
        return None


def _room(db: Session, lane: str) -> int:
    """A backlog stays in the ledger, where it delays no other lane and can still be cancelled.

    Jobs that have sat in the broker for a while stop counting, or a busy queue would starve its retries.
    """
    lease = conf.lease()
    lately = (times.now(lease - _IN_FLIGHT_FOR), times.now(lease))
    in_flight = db.rows(Job).filter(state=State.QUEUED, due_at__range=lately, lane=lane).count()
    if not in_flight:
        return _IN_FLIGHT
    slots = db.rows(Worker).filter(ALIVE).aggregate(slots=Sum("slots"))["slots"] or 0
    most = _IN_FLIGHT + 2 * slots
    # Waiting for room for a good batch lets one worker serve the lane while the others back off.
    return int(min(most - in_flight, BATCH)) if in_flight <= most // 2 else 0


def _fitting(sizes: Sequence[int]) -> int:
    return max(1, bisect(list(accumulate(sizes)), _BYTES_A_BATCH))


def _paced(db: Session, policy: str, wanted: int) -> int:
    rate = controls.effective_named(policy).release_per_second if policy else None
    if rate is None:
        return wanted
    now, dial = clock.now(), Counter.locked(f"pace:{digest(policy)}", db.alias)
    # The upper bound lets a raised rate take effect at once.
    start = min(max(dial.value, now - _PACE_SLACK), now + 1 / rate)
    allowed = 0 if start > now else min(wanted, int((now - start) * rate) + 1)
    dial.value = start + allowed / rate
    dial.save(using=db.alias)
    return allowed
