"""Cancelling jobs for Celery's revoke commands, and the cancellations that Celery has yet to hear of."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from celery.utils.functional import chunks
from django.db.models import Q, QuerySet

from celery_resilient.core import encryption, records
from celery_resilient.core.message import share_a_stamp
from celery_resilient.core.states import PENDING, UNFINISHED, State
from celery_resilient.core.text import label
from django_celery_resilient import conf, times
from django_celery_resilient.ledger import transitions
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import Session
from django_celery_resilient.models import Job, PendingRevocation, ServedQueue

_REVOCABLE = (*UNFINISHED, State.DEAD)  # A letter may replay itself.
_BATCH = 200


def revoke(app: str, task_ids: Collection[str]) -> bool:
    with session() as db:
        batches = chunks(map(label, task_ids), _BATCH)
        jobs = (_revocable(db, app).filter(task_id__in=batch) for batch in batches)
        return _revoke(db, [pk for batch in jobs for pk in batch.values_list("pk", flat=True)])


def revoke_stamped(app: str, stamps: Mapping[str, Sequence[Any]]) -> bool:
    with session() as db:
        stamped = _revocable(db, app).filter(stamps__isnull=False).values_list("pk", "stamps")
        return _revoke(db, [pk for pk, own in stamped if share_a_stamp(json.loads(str(own)), stamps)])


def purge(app: str, queues: Collection[str]) -> tuple[int, int]:
    with session() as db:
        jobs = db.rows(Job).filter(of_app(db, app), queue__in=[label(name) for name in queues])
        queued, cancelled = list(jobs.filter(state=State.QUEUED).values_list("pk", flat=True)), 0
        for batch in chunks(iter(queued), _BATCH):
            with db.atomic():
                still_queued = db.rows(Job).filter(pk__in=batch, state=State.QUEUED)
                still_queued.update(revoked=True)  # This locks them, on SQLite too.
                cancelled += transitions.cancel(still_queued)
        return cancelled, jobs.filter(state__in=PENDING).count()


def revoke_claimed(job: records.Job) -> None:
    with session() as db, db.atomic():
        transitions.cancel(
            db.rows(Job).select_for_update().filter(pk=job.id, token=job.token), announced=True
        )


@contextmanager
def unannounced(app: str) -> Iterator[list[tuple[str, bytes]]]:
    with session() as db, db.atomic():
        due = db.unlocked_rows(PendingRevocation).filter(of_app(db, app), due_at__lte=times.now())
        ids = list(due.values_list("pk", flat=True)[:_BATCH])
        # If this worker dies, another finds them a lease later.
        db.rows(PendingRevocation).filter(pk__in=ids).update(due_at=times.now(conf.lease()))
        found = list(db.rows(Job).filter(pk__in=ids).values_list("pk", "task_name", "message"))
    unreadable = {pk for pk, _, message in found if encryption.missing_key_of(message)}
    ids = [pk for pk in ids if pk not in unreadable]  # The others stay for a worker that has their key.
    yield [
        (task_name, bytes(message)) for pk, task_name, message in found if message and pk not in unreadable
    ]
    with session() as db, db.atomic():
        db.rows(Job).filter(pk__in=ids).update(message=None)
        db.rows(PendingRevocation).filter(pk__in=ids).delete()


def of_app(db: Session, app: str) -> Q:
    """An app's rows, and those of a sender whose app name no worker has."""
    others = db.rows(ServedQueue).exclude(app=app).values_list("app", flat=True).distinct()
    return ~Q(app__in=list(others))


def _revocable(db: Session, app: str) -> QuerySet[Job]:
    return db.rows(Job).filter(of_app(db, app), state__in=_REVOCABLE, revoked=False)


def _revoke(db: Session, job_ids: Sequence[Any]) -> bool:
    """Locked rows are passed over: an atomic step keeps its job's row locked for its whole transaction."""
    reached = 0
    for batch in chunks(iter(job_ids), _BATCH):
        with db.atomic():
            locked = list(db.unlocked_rows(Job).filter(pk__in=batch).values_list("pk", flat=True))
            jobs = db.rows(Job).filter(pk__in=locked)
            jobs.filter(state__in=_REVOCABLE).update(revoked=True)
            transitions.cancel(jobs.filter(state__in=PENDING))
        reached += len(locked)
    return reached == len(job_ids)
