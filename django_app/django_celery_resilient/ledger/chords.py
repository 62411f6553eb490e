"""Which members each chord has counted."""

from celery_resilient.core import encryption
from celery_resilient.core.text import label
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.models import ChordPart, Job


def note(group_id: str, task_id: str, job_id: str, roll: str | None) -> tuple[bool, str | None]:
    member = {"group_id": label(group_id), "task_id": label(task_id)}
    roll = encryption.encrypt(roll)
    with session() as db:
        if (part := db.rows(ChordPart).filter(**member).first()) is None:
            db.insert_missing(ChordPart, [member | {"job_id": job_id, "roll": roll}])
            return False, None
        # After a replay, a chain's last link returns in place of the link that died.
        revived = db.rows(Job).filter(pk=part.job_id, replays__gt=0)
        if part.job_id.hex == job_id or (part.roll is not None and revived.exists()):
            return True, encryption.decrypt(part.roll)
        # Another job under this id: the same chord has been sent a second time.
        db.rows(ChordPart).filter(**member).update(job_id=job_id, roll=roll)
        return False, None


def round(group_id: str) -> str:  # noqa: A001
    with session() as db:
        parts = db.rows(ChordPart).filter(group_id=label(group_id)).order_by("task_id")
        return str(parts.values_list("job_id", flat=True).first())
