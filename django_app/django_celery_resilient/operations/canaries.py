"""The few letters that a batch replays first, to see whether the cause is really gone."""

from collections import Counter
from typing import NamedTuple

from django.db.models import Count, QuerySet

from celery_resilient.core.decision import Cause
from django_celery_resilient.models import DeadLetter

FEWEST, MOST = 5, 10

_VOLUNTARY_WAITS = (Cause.SLEEP, Cause.POLL, Cause.SNOOZE)
"""A job that waits of its own accord has got past what killed it, and may not end for days."""


class Verdicts(NamedTuple):
    passed: int
    failed: int
    pending: int


def choose(letters: QuerySet[DeadLetter]) -> list[int]:
    """One of each of the largest kinds, and more if that is too few.

    The longest dead go first, so a letter that always fails is not the canary of the next batch too.
    """
    oldest = letters.order_by("died_at").values_list("pk", flat=True)
    kinds = letters.values_list("kind").annotate(size=Count("*")).order_by("-size")[:MOST]
    chosen = [pk for kind, _size in kinds for pk in oldest.filter(kind=kind)[:1]]
    return chosen + list(oldest.exclude(pk__in=chosen)[: max(FEWEST - len(chosen), 0)])


def verdicts(canaries: QuerySet[DeadLetter]) -> Verdicts:
    found = Counter(_verdict(*row) for row in canaries.values_list("status", "job__waiting_for"))
    return Verdicts(*(found[name] for name in Verdicts._fields))


def _verdict(status: str, waiting_for: str | None) -> str:
    if status == DeadLetter.Status.REPLAYING:
        return "passed" if waiting_for in _VOLUNTARY_WAITS else "pending"
    return "passed" if status == DeadLetter.Status.RESOLVED else "failed"
