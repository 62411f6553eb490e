"""What has become of the letters that batches replayed."""

from django.db.models import Count, OuterRef, QuerySet, Subquery
from django.db.models.functions import Coalesce

from django_celery_resilient.models import BatchLetter, DeadLetter, ReplayBatch

OUTCOMES = {
    "resolved": DeadLetter.Status.RESOLVED,
    "died_again": DeadLetter.Status.OPEN,
    "under_way": DeadLetter.Status.REPLAYING,
    "discarded": DeadLetter.Status.DISCARDED,
}


def with_outcomes(batches: QuerySet[ReplayBatch]) -> QuerySet[ReplayBatch]:
    """Annotate each batch with how many of the letters that it replayed now have each outcome."""
    return batches.annotate(**{name: _replayed_letters(status) for name, status in OUTCOMES.items()})


def _replayed_letters(status: str) -> Coalesce:
    replayed = BatchLetter.objects.filter(batch=OuterRef("pk"), letter__status=status)
    return Coalesce(Subquery(replayed.values("batch").annotate(size=Count("*")).values("size")), 0)
