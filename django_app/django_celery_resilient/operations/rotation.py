"""Encrypting every stored payload with the first key, a page of jobs at a time, while the workers run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from django.db.models import Model, QuerySet
from django.db.models.functions import Substr

from celery_resilient.core import encryption
from celery_resilient.core.encryption import MissingKey
from celery_resilient.core.records import Labels
from django_celery_resilient.ledger import storage
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import Action, Attempt, ChordPart, DeadLetter, Job, Signal, Step
from django_celery_resilient.operations import audit, bulk

ENCRYPTED: dict[type[Model], tuple[str, ...]] = {
    Job: ("message", "arguments", "result"),
    DeadLetter: ("original", "arguments", "error_payload"),
    Attempt: ("error_payload",),
    Step: ("value",),
    Signal: ("value",),
    ChordPart: ("roll",),
}
"""Every column that holds payloads. Each of these rows belongs to a job."""


@dataclass
class Rotation:
    rewritten: int = 0
    left: Counter[str] = field(default_factory=Counter)
    """How many values stay as they were, by the reason."""


def rotate(*, actor: str = "", dry_run: bool = False, progress: bulk.Progress | None = None) -> Rotation:
    """Rewrite the values that are in the clear or have another key. It is safe to stop, and to repeat."""
    if not encryption.key_ids():
        raise ValueError("There is no key to encrypt with: set CELERY_RESILIENT_ENCRYPTION_KEYS.")
    using, rotation = write_alias(), Rotation()
    for page in bulk.pages(Job.objects.using(using).all()):
        with bulk.writing(using):
            _rotate_page(using, page, rotation, dry_run=dry_run)
        if progress:
            progress(len(page))
    if rotation.rewritten and not dry_run:
        subject = f"key {encryption.key_ids()[0]}"
        audit.record(using, Action.Verb.ROTATE, subject, actor, count=rotation.rewritten)
    return rotation


def _rotate_page(using: str, job_ids: Sequence[Any], rotation: Rotation, *, dry_run: bool) -> None:
    jobs = Job.objects.using(using).filter(pk__in=job_ids)
    # Whoever writes or erases a payload locks its job first.
    list(jobs.select_for_update().order_by("pk").values_list("pk"))
    for row, column in _stale(using, job_ids):
        try:
            value = _encrypted_anew(row.values_list(column, flat=True).get())
        except (MissingKey, ValueError) as error:
            rotation.left[str(error)] += 1
            continue
        rotation.rewritten += 1
        if not dry_run:
            row.update(**{column: value})
    if not dry_run:
        _forget_needed_keys(jobs)


def _stale(using: str, job_ids: Sequence[Any]) -> Iterator[tuple[QuerySet[Any], str]]:
    """Each value to rewrite, as its row and column. Only their starts are read, since values may be large."""
    for model, columns in ENCRYPTED.items():
        rows = model._default_manager.using(using)
        own = rows.filter(**{"pk__in" if model is Job else "job_id__in": job_ids})
        for column in columns:
            kind: Any = model._meta.get_field(column)
            head = Substr(column, 1, encryption.HEAD_LENGTH, output_field=kind)
            for pk, start in list(own.filter(**{f"{column}__isnull": False}).values_list("pk", head)):
                if start and encryption.key_id_of(start) != encryption.key_ids()[0]:
                    yield rows.filter(pk=pk), column


def _encrypted_anew(stored: Any) -> bytes | str:
    value: bytes | str = encryption.encrypt(encryption.decrypt(stored))
    if not storage.fits(len(value)):
        raise ValueError("once encrypted it would be too large for the database")
    return value


def _forget_needed_keys(jobs: QuerySet[Job]) -> None:
    """Put jobs that waited for an old key back in their lanes. One that still needs it is set aside again."""
    for pk, *stored in jobs.filter(needs_keys__isnull=False).values_list("pk", *Labels._fields):
        labels = Labels._make(stored)._replace(needs_keys=None)
        jobs.filter(pk=pk).update(needs_keys=None, lane=labels.lane)
