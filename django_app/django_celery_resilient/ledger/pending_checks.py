"""Pending checks: rows that ask a worker to look at a workflow's job, which `workflows.attend_due` does."""

from collections.abc import Iterable
from uuid import UUID

from django.db.models import QuerySet

from django_celery_resilient import times
from django_celery_resilient.ledger.session import Statement
from django_celery_resilient.models import Fanout, Job, PendingCheck

_INSERT = 'INSERT INTO "resilient_pending_check" ("job_id", "due_at") SELECT DISTINCT'

# Each ends with the column that holds a job's id, as `Session.update_each` needs. Any past time is due.
OF_PARENTS = Statement(f'{_INSERT} "parent_id", "created_at" FROM "resilient_job" WHERE "id"')
OF_THOSE_WITH_CHILDREN = Statement(f'{_INSERT} "job_id", "created_at" FROM "resilient_fanout" WHERE "job_id"')


def ask(using: str, job_ids: Iterable[UUID], after: float = 0) -> None:
    """Have a worker look at each of the jobs, `after` seconds from now."""
    due_at = times.now(after)
    PendingCheck.objects.using(using).bulk_create(PendingCheck(job_id=pk, due_at=due_at) for pk in job_ids)


def ask_for_families(jobs: QuerySet[Job]) -> None:
    """Ask for the jobs' parents, and for those of the jobs that have children."""
    parents = dict(jobs.values_list("pk", "parent_id"))
    with_children = Fanout.objects.using(jobs.db).filter(job_id__in=parents).values_list("job_id", flat=True)
    ask(jobs.db, {*with_children, *filter(None, parents.values())})
