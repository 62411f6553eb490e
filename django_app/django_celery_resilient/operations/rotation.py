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
from django_celery_resilient.ledger.session import BATCH
from django_celery_resilient.models import Action, Attempt, Chord, ChordPart, DeadLetter, Job, Signal, Step
from django_celery_resilient.operations import audit, bulk

OF_JOBS: dict[type[Model], tuple[str, ...]] = {
    Job: ("message", "arguments", "result"),
    DeadLetter: ("original", "arguments", "error_payload"),
    Attempt: ("error_payload",),
    Step: ("value",),
    Signal: ("value",),
}
"""The columns that hold a job's payloads."""
OF_CHORDS: dict[type[Model], tuple[str, ...]] = {ChordPart: ("value", "header"), Chord: ("header",)}
"""Those that hold a chord's, whose rows may outlive their jobs."""


@dataclass
class Rotation:
    dry_run: bool
    rewritten: int = 0
    left: Counter[str] = field(default_factory=Counter)
    """How many values stay as they were, by the reason."""

    def rewrite(self, row: QuerySet[Any], column: str) -> None:
        if not (stored := row.select_for_update().values_list(column, flat=True).first()):
            return
        try:
            value = _encrypted_anew(stored)
        except (MissingKey, ValueError) as error:
            self.left[str(error)] += 1
            return
        self.rewritten += 1
        if not self.dry_run:
            row.update(**{column: value})


def rotate(*, actor: str = "", dry_run: bool = False, progress: bulk.Progress | None = None) -> Rotation:
    """Rewrite the values that are in the clear or have another key. It is safe to stop, and to repeat."""
    if not encryption.key_ids():
        raise ValueError("There is no key to encrypt with: set CELERY_RESILIENT_ENCRYPTION_KEYS.")
    using, rotation = write_alias(), Rotation(dry_run)
    for page in bulk.pages(Job.objects.using(using).all()):
        with bulk.writing(using):
            _rotate_jobs(using, page, rotation)
        if progress:
            progress(len(page))
    _rotate_chords(using, rotation)
    if rotation.rewritten and not dry_run:
        subject = f"key {encryption.key_ids()[0]}"
        audit.record(using, Action.Verb.ROTATE, subject, actor, count=rotation.rewritten)
    return rotation


def _rotate_jobs(using: str, job_ids: Sequence[Any], rotation: Rotation) -> None:
    jobs = Job.objects.using(using).filter(pk__in=job_ids)
    # Whoever writes or erases a job's payload locks the job first.
    list(jobs.select_for_update().order_by("pk").values_list("pk"))
    for model, columns in OF_JOBS.items():
        own = jobs if model is Job else model._default_manager.using(using).filter(job_id__in=job_ids)
        for row, column in _stale(own, columns):
            rotation.rewrite(row, column)
    if not rotation.dry_run:
        _forget_needed_keys(jobs)


def _rotate_chords(using: str, rotation: Rotation) -> None:
    """Encrypt the stored values of chords again.

    One row a transaction, since a returning member locks its part and then its chord.
    """
    for model, columns in OF_CHORDS.items():
        rows = model._default_manager.using(using)
        groups = rows.order_by("group_id").values_list("group_id", flat=True).distinct()
        page = list(groups[:BATCH])
        while page:
            for row, column in _stale(rows.filter(group_id__in=page), columns):
                with bulk.writing(using):
                    rotation.rewrite(row, column)
            page = list(groups.filter(group_id__gt=page[-1])[:BATCH])


def _stale(rows: QuerySet[Any], columns: Sequence[str]) -> Iterator[tuple[QuerySet[Any], str]]:
    """Each value to rewrite, as its row and column. Only their starts are read, since values may be large."""
    for column in columns:
        head = Substr(column, 1, encryption.HEAD_LENGTH, output_field=rows.model._meta.get_field(column))
        for pk, start in list(rows.filter(**{f"{column}__isnull": False}).values_list("pk", head)):
            if start and encryption.key_id_of(start) != encryption.key_ids()[0]:
                yield rows.model._default_manager.using(rows.db).filter(pk=pk), column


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
