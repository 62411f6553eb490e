"""Cancelling jobs, whether Celery's revoke or a person asks for it."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from uuid import UUID

from celery.utils.functional import chunks
from django.db.models import F, QuerySet

from celery_resilient.core.message import Message
from celery_resilient.core.records import Labels, State
from celery_resilient.core.text import label
from celery_resilient.publishing import share_a_stamp
from django_celery_resilient import conf, times
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.lanes import UNHELD, untold_lane
from django_celery_resilient.ledger.session import Session
from django_celery_resilient.models import DeadLetter, Job

PENDING = (State.WAITING, State.HELD, State.QUEUED)
_UNFINISHED = (*PENDING, State.RUNNING, State.DEAD)  # A letter may replay itself.
_BATCH = 200


def cancel(jobs: QuerySet[Job], *, told: bool = False) -> int:
    """Cancel jobs that the caller has locked. A cancelled replay goes back to being an open letter."""
    fresh: defaultdict[str, list[UUID]] = defaultdict(list)
    replays: list[UUID] = []
    for job_id, app, replayed in jobs.filter(ending=None).values_list("pk", "app", "replays"):
        (replays if replayed else fresh[app]).append(job_id)
    rows = Job.objects.using(jobs.db)
    stop = UNHELD | {"generation": F("generation") + 1, "waiting_for": None, "updated_at": times.now()}
    for app, ids in fresh.items():
        telling = {"lane": None, "message": None} if told else {"lane": untold_lane(app)}
        rows.filter(pk__in=ids).update(
            state=State.CANCELLED, due_at=times.now(conf.KEEP_CLOSED), **stop, **telling
        )
    if replays:
        rows.filter(pk__in=replays).update(state=State.DEAD, due_at=None, lane=None, revoked=False, **stop)
        DeadLetter.objects.using(jobs.db).filter(job_id__in=replays).update(status=DeadLetter.Status.OPEN)
    return len(replays) + sum(map(len, fresh.values()))


def revoke(app: str, task_ids: Collection[str]) -> None:
    with session() as db:
        for batch in chunks(map(label, task_ids), _BATCH):
            _revoke(db, list(db.rows(Job).filter(app=app, task_id__in=batch).values_list("pk", flat=True)))


def revoke_stamped(app: str, stamps: Mapping[str, Sequence[Any]]) -> None:
    with session() as db:
        stamped = db.rows(Job).filter(app=app, state__in=_UNFINISHED, stamps__isnull=False)
        matches = [
            pk
            for pk, own in stamped.values_list("pk", "stamps")
            if share_a_stamp(json.loads(str(own)), stamps)
        ]
        for batch in chunks(iter(matches), _BATCH):
            _revoke(db, batch)


def cancelled(token: str) -> None:
    with session() as db, db.atomic():
        cancel(db.rows(Job).select_for_update().filter(state=State.RUNNING, token=token), told=True)


@contextmanager
def untold(app: str) -> Iterator[list[tuple[Labels, Message]]]:
    with session() as db, db.atomic():
        # Moving the timer on is this worker's claim. If it dies, another finds the jobs a lease later.
        closed = times.now(conf.KEEP_CLOSED)
        rows = db.free_rows(Job).filter(lane=untold_lane(app), due_at__lte=closed).order_by("due_at")
        found = list(rows.values_list("pk", "message", *Labels._fields)[:_BATCH])
        ids = [row[0] for row in found]
        db.rows(Job).filter(pk__in=ids).update(due_at=times.now(conf.KEEP_CLOSED + conf.lease()))
    yield [(Labels(*labels), Message.unpack(message)) for _, message, *labels in found if message]
    with session() as db:
        db.rows(Job).filter(pk__in=ids).update(lane=None, message=None)


def _revoke(db: Session, job_ids: Sequence[UUID]) -> None:
    with db.atomic():
        jobs = db.rows(Job).filter(pk__in=job_ids)
        jobs.filter(state__in=_UNFINISHED).update(revoked=True)
        cancel(jobs.filter(state__in=PENDING))
