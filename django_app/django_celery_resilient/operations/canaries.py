"""Judging each cause in a replay batch by what became of its letters: the first few, and all the rest."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import TypedDict

from django.db.models import Count, QuerySet

from celery_resilient.core.decision import Cause
from django_celery_resilient.ledger.session import BATCH
from django_celery_resilient.models import BatchLetter, DeadLetter, ReplayBatch

FEWEST, MOST = 5, 10
_JUDGED_TOGETHER = 50

_VOLUNTARY_WAITS = (Cause.SLEEP, Cause.POLL, Cause.SNOOZE)
"""A job that waits of its own accord has got past what killed it, and may not end for days."""


class Verdict(Enum):
    PASSED = auto()
    FAILED = auto()
    PENDING = auto()


class CauseProgress(TypedDict):
    """An item of `ReplayBatch.causes`."""

    kind: str
    cursor: int
    """The last letter that the batch has dealt with."""
    judged_after: int
    """Only the `BatchLetter` rows after this one count, so that a continued batch tries the cause afresh."""
    finished: bool
    failure: str
    """Why its remaining letters are held back, if they are."""


def causes_of(letters: QuerySet[DeadLetter], cursor: int) -> list[CauseProgress]:
    """The largest first."""
    kinds = letters.values_list("kind").annotate(size=Count("*")).order_by("-size", "kind")
    return [
        CauseProgress(kind=kind, cursor=cursor, judged_after=0, finished=False, failure="")
        for kind, _size in kinds
    ]


def choose(letters: QuerySet[DeadLetter], causes: Sequence[CauseProgress]) -> list[int]:
    """One letter of each of the largest causes, and more if that is too few.

    The longest dead go first, so a letter that always fails is not the canary of the next batch too.
    """
    oldest = letters.order_by("died_at").values_list("pk", flat=True)
    chosen = [pk for cause in causes[:MOST] for pk in oldest.filter(kind=cause["kind"])[:1]]
    return chosen + list(oldest.exclude(pk__in=chosen)[: max(FEWEST - len(chosen), 0)])


def of_canaries(batch: ReplayBatch) -> list[Verdict]:
    letters = DeadLetter.objects.using(batch._state.db).filter(pk__in=batch.canaries)
    return [_verdict(*row) for row in letters.values_list("status", "job__waiting_for")]


def of_cause(batch: ReplayBatch, cause: CauseProgress) -> list[Verdict]:
    """The verdicts on the cause's latest replays, the newest first."""
    replayed = BatchLetter.objects.using(batch._state.db).filter(
        batch=batch, kind=cause["kind"], pk__gt=cause["judged_after"]
    )
    latest = replayed.order_by("-pk").values_list("letter__status", "letter__job__waiting_for")
    return [_verdict(*row) for row in latest[: 2 * BATCH]]


def failure(verdicts: Sequence[Verdict]) -> str:
    """Why the cause is not fixed, if half of a run of its latest replays have failed again.

    Those still under way within the run count for the cause, since failing is often quicker than passing.
    """
    newest_decided = next((at for at, each in enumerate(verdicts) if each is not Verdict.PENDING), 0)
    run = verdicts[newest_decided:][:_JUDGED_TOGETHER]
    failed = run.count(Verdict.FAILED)
    return f"{failed} of the latest {len(run)} failed again" if FEWEST <= len(run) <= 2 * failed else ""


def allowance(verdicts: Sequence[Verdict]) -> int:
    """How many more of a cause's letters may go now. It grows with the lead of successes over failures."""
    lead = verdicts.count(Verdict.PASSED) - verdicts.count(Verdict.FAILED)
    if pending := verdicts.count(Verdict.PENDING):
        return max(2 * lead - pending, 0)
    return FEWEST - len(verdicts) if lead <= 0 and len(verdicts) < FEWEST else max(2 * lead, FEWEST)


def _verdict(status: str, waiting_for: str | None) -> Verdict:
    if status == DeadLetter.Status.REPLAYING:
        return Verdict.PASSED if waiting_for in _VOLUNTARY_WAITS else Verdict.PENDING
    return Verdict.PASSED if status == DeadLetter.Status.RESOLVED else Verdict.FAILED
