"""The other jobs of a job's chain, group or chord.

Celery links a chain by its first task's id. The jobs of a group or chord share only the group's id, and
each may start a chain of its own.
"""

from typing import NamedTuple

from django.db.models import QuerySet

from django_celery_resilient.models import Job
from django_celery_resilient.queries.attempts import failed_attempts

_MOST = 20


class Canvas(NamedTuple):
    jobs: list[Job]
    """Some of them, the job itself included, the oldest first. Empty if it is alone."""
    root: str | None
    group: str | None


def canvas_of(job: Job) -> Canvas:
    jobs = (
        Job.objects.using(job._state.db)
        .defer("message", "result")
        .annotate(failed_attempts=failed_attempts())
    )
    root = job.root_id or job.task_id
    line = [*jobs.filter(pk=job.pk), *jobs.filter(task_id=root)[:_MOST], *_latest(jobs.filter(root_id=root))]
    group = next((each.group_id for each in line if each.group_id), None)
    members = _latest(jobs.filter(group_id=group)) if group else []
    others = {each.root_id or each.task_id for each in members} - {root}
    found = {*line, *members, *jobs.filter(root_id__in=others)[:_MOST]}
    in_order = sorted(found, key=lambda each: each.created_at) if len(found) > 1 else []
    return Canvas(in_order, root if len(set(line)) > 1 else None, group)


def _latest(jobs: QuerySet[Job]) -> list[Job]:
    return list(jobs.order_by("-updated_at")[:_MOST])
