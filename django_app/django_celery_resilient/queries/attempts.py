"""Which of a job's recorded attempts are failures, and the error behind an open breaker."""

from collections.abc import Iterable
from typing import Any

from django.db.models import Count, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Coalesce

from celery_resilient.core.decision import Cause
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import Attempt, Circuit, Job

FAILURE_CAUSES = (Cause.ERROR, Cause.TIMEOUT, Cause.CRASH, Cause.RETRY)

REPEATS_STEP_FAILURE = ~Q(step="") & Q(until__isnull=True, why__regex=r"""^step ['"].*['"] failed: """)
"""A step's last failure is recorded once for the step, and once more for the job that it ends."""
_NEVER_RAN = Q(cause=Cause.ERROR, error_type="")
"""The record of a job that ended before its body began, such as at its deadline."""


def failed_attempts(job: str = "pk", **lookups: Any) -> Coalesce:
    """An expression that counts a job's failed attempts, in its steps and before its replays too.

    `job` names the outer query's column for the job's id. A poll's "not yet" is no failure.
    """
    failures = Attempt.objects.filter(job=OuterRef(job), cause__in=FAILURE_CAUSES, **lookups)
    counted = (
        failures.exclude(REPEATS_STEP_FAILURE | _NEVER_RAN).order_by().values("job").annotate(size=Count("*"))
    )
    return Coalesce(Subquery(counted.values("size")), 0)


def with_last_error(jobs: QuerySet[Job]) -> QuerySet[Job]:
    """Annotate each job with the `error_type` and `error_message` of its latest error."""
    latest = Attempt.objects.filter(job=OuterRef("pk")).exclude(error_type="").order_by("-pk")
    return jobs.annotate(
        **{name: Subquery(latest.values(name)[:1]) for name in ("error_type", "error_message")}
    )


def breaker_errors(circuits: Iterable[Circuit]) -> dict[str, Attempt]:
    """For each open breaker, by its id, the latest error of the last job whose failure counted for it."""
    opened = [each for each in circuits if each.state == Circuit.State.OPEN and each.failures]
    last_failed = {each.pk: max(each.failures, key=each.failures.get) for each in opened}
    attempts = Attempt.objects.using(write_alias()).filter(job_id__in=last_failed.values())
    errors = attempts.exclude(error_type="").defer("traceback").order_by("pk")
    latest = {each.job_id.hex: each for each in errors}
    return {circuit_id: latest[job_id] for circuit_id, job_id in last_failed.items() if job_id in latest}
