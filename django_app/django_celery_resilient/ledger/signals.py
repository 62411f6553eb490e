"""Storing signals, and handing them to the steps that wait for them."""

from collections.abc import Sequence
from uuid import UUID

from django.db import IntegrityError, transaction
from django.db.models import QuerySet

from celery_resilient.core import encryption, records
from celery_resilient.core.checkpoints import Checkpoint
from celery_resilient.core.workflows import PendingSignal, signal_gate
from django_celery_resilient import times
from django_celery_resilient.ledger import pending_checks, steps
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import Session
from django_celery_resilient.models import Signal


def store(
    using: str, job_ids: Sequence[UUID], name: str, value: str, identity: str | None, actor: str
) -> list[UUID]:
    """Store a signal for each job that has none of that identity, and return those. It locks no job."""
    shared = {
        "name": name,
        "gate": signal_gate(name),
        "value": encryption.encrypt(value),
        "identity": identity,
        "actor": actor,
    }
    signals, stored = Signal.objects.using(using), []
    for job_id in job_ids:
        try:
            with transaction.atomic(using):
                signals.create(job_id=job_id, created_at=times.now(), **shared)
        except IntegrityError:
            continue  # Another transaction has just stored the same signal.
        stored.append(job_id)
    pending_checks.ask(using, stored)
    return stored


def pending(db: Session, job_id: str, gate: str) -> QuerySet[Signal]:
    return db.rows(Signal).filter(job_id=job_id, gate=gate)


def first_pending(job: records.Job, gate: str) -> PendingSignal | None:
    with session() as db:
        found = pending(db, job.id, gate).values_list("pk", "value").first()
    return found and PendingSignal(found[0], encryption.decrypt(str(found[1])))


def receive(job: records.Job, signal_id: int, checkpoint: Checkpoint) -> bool:
    with session() as db, db.atomic():
        if saved := steps.save(job, checkpoint):
            signal = db.rows(Signal).filter(pk=signal_id)
            signal.update(gate=None, value=None, step=checkpoint.key, received_at=times.now())
        return saved
