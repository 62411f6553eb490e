"""Sending jobs to another queue, as after a queue was renamed."""

from collections.abc import Sequence
from functools import partial
from uuid import UUID

from django.db.models import Q, QuerySet

from celery_resilient.core.message import Message
from celery_resilient.core.records import Labels
from celery_resilient.core.states import PENDING, State
from celery_resilient.core.text import LONGEST_LABEL, label
from django_celery_resilient.ledger import rows
from django_celery_resilient.models import Action, DeadLetter, Job
from django_celery_resilient.operations import audit, bulk


def movable(queue: str) -> Q:
    """Dead jobs move too, so that a replay finds a worker."""
    return Q(state__in=(*PENDING, State.UNNOTIFIED, State.DEAD)) & ~Q(queue=queue, via_broker=False)


def move(jobs: QuerySet[Job], queue: str, *, actor: str = "", progress: bulk.Progress | None = None) -> int:
    """Give the jobs that are on no worker another queue, and count them. Their times do not change."""
    if not (queue := queue.strip()) or label(queue) != queue:
        raise ValueError(f"A queue's name has 1 to {LONGEST_LABEL} characters.")
    return bulk.apply(bulk.narrowed(jobs, movable(queue)), partial(_move, queue=queue, actor=actor), progress)


def _move(using: str, job_ids: Sequence[UUID], *, queue: str, actor: str) -> int:
    jobs = Job.objects.using(using)
    locked = jobs.select_for_update().filter(movable(queue), pk__in=job_ids).order_by("pk")
    found = {pk: Labels(*labels) for pk, *labels in locked.values_list("pk", *Labels._fields)}
    for pk, labels in found.items():
        job = jobs.filter(pk=pk)
        # The message has the queue too, and a retry with new arguments takes it from there.
        stored = job.values_list("message", flat=True).get()
        message = stored and Message.unpack(stored)._replace(queue=queue, route=None).pack()
        job.update(message=message, **rows.labels(labels._replace(queue=queue, via_broker=False)))
    DeadLetter.objects.using(using).filter(job_id__in=found).update(queue=queue)
    audit.record_jobs(using, Action.Verb.MOVE, found, actor, to=queue)
    return len(found)
