"""Erasing the payloads of jobs that close. `transitions` does so in the commit that closes them."""

from collections.abc import Sequence
from typing import Any

from django_celery_resilient.ledger.session import Session, Statement
from django_celery_resilient.models import Attempt, DeadLetter, Signal, Step

NO_PAYLOAD: dict[str, Any] = {"message": None, "arguments": "", "stamps": None}
"""The changes that erase the payload in a job's own row."""

# Each statement ends with the column that holds a job's id, as `Session.update_each` needs.
STEP_VALUES = Statement('UPDATE "resilient_step" SET "value" = NULL WHERE "job_id"')
SIGNAL_VALUES = Statement('UPDATE "resilient_signal" SET "value" = NULL WHERE "job_id"')
ERROR_PAYLOADS = Statement(
    'UPDATE "resilient_attempt" SET "error_payload" = NULL WHERE "error_payload" IS NOT NULL AND "job_id"'
)


def resolved_letters(db: Session, now: float) -> Statement:
    """The statement that resolves the letters of replayed jobs, and erases their payloads."""
    return Statement(
        'UPDATE "resilient_dead_letter" SET "status" = %s, "closed_at" = %s, "original" = NULL, '
        '"error_payload" = NULL WHERE "job_id"',
        [DeadLetter.Status.RESOLVED.value, db.time(now)],
    )


def erase_values(using: str, job_ids: Sequence[Any]) -> None:
    """Erase the jobs' step values, signal values and error payloads through the ORM."""
    for model, column in ((Step, "value"), (Signal, "value"), (Attempt, "error_payload")):
        kept = model._default_manager.using(using).filter(job_id__in=job_ids, **{f"{column}__isnull": False})
        kept.update(**{column: None})
