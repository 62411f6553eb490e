"""Recording who did what. The caller is in the transaction that makes the change."""

from collections.abc import Iterable
from typing import Any
from uuid import UUID

from celery_resilient.core.text import label
from celery_resilient.execution.error_text import LONGEST_MESSAGE, shown
from django_celery_resilient import times
from django_celery_resilient.models import Action, Job


def record(
    using: str, verb: Action.Verb, subject: object, actor: str, note: str = "", **details: Any
) -> None:
    Action.objects.using(using).create(
        verb=verb, subject=label(subject), actor=label(actor), note=as_note(note), details=details
    )


def record_jobs(
    using: str, verb: Action.Verb, job_ids: Iterable[UUID], actor: str, note: str = "", **details: Any
) -> None:
    shared = {"actor": label(actor), "note": as_note(note), "details": details, "created_at": times.now()}
    # Not the job's key, which may be somebody's name and must go when the job is erased.
    jobs = Job.objects.using(using).filter(pk__in=job_ids).values_list("pk", "task_name", "task_id")
    Action.objects.using(using).bulk_create(
        Action(verb=verb, job_id=pk, subject=label(f"{name}[{task_id}]"), **shared)
        for pk, name, task_id in jobs
    )


def as_note(text: str) -> str:
    return shown(text.strip(), LONGEST_MESSAGE)
