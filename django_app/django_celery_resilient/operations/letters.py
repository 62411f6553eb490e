"""Replaying dead letters."""

from django.db import transaction
from django.db.models import F, QuerySet

from celery_resilient.decision import Cause
from django_celery_resilient.ledger.lanes import make_due
from django_celery_resilient.models import DeadLetter, Job


def replay(letters: QuerySet[DeadLetter], *, per_second: float | None = None, actor: str = "") -> int:
    with transaction.atomic(letters.db):
        ids = list(letters.filter(status=DeadLetter.Status.OPEN).values_list("job_id", flat=True))
        if not ids:
            return 0
        DeadLetter.objects.using(letters.db).filter(job_id__in=ids).update(status=DeadLetter.Status.REPLAYING)
        return make_due(
            Job.objects.using(letters.db).filter(pk__in=ids),
            generation=F("generation") + 1,
            replays=F("replays") + 1,
            waiting_for=Cause.REPLAY,
            revoked=False,
            **dict.fromkeys(("failures", "retries", "crashes"), 0),
            **dict.fromkeys(("started_at", "expires_at", "ending", "result", "interruption"), None),
        )
