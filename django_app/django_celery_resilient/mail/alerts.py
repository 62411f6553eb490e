"""Finds what no recent mail has reported: new causes of letters, and troubled lines, breakers and queues."""

from datetime import datetime
from typing import NamedTuple

from django.db.models import Count, Max, QuerySet

from celery_resilient.core.text import digest
from django_celery_resilient import times
from django_celery_resilient.ledger.session import Session
from django_celery_resilient.models import Circuit, DeadLetter, SentAlert
from django_celery_resilient.queries import flow, queues

_KIND_IS_NEW_AFTER, _BREAKER_IS_NEW_AFTER = 86400, 3600
_QUEUE_IS_UNSERVED_AFTER = 300


class NewCause(NamedTuple):
    """Letters of one task, error type and place in the code."""

    topic: str
    letters: int
    latest: DeadLetter


class BreakerOpened(NamedTuple):
    topic: str
    policy: str
    partition: str


class LineBlocked(NamedTuple):
    """A dead letter that keeps its line's turn."""

    topic: str
    letter_id: int
    task_name: str
    tenant: str | None


class QueueUnserved(NamedTuple):
    topic: str
    queue: str
    jobs: int


Alert = NewCause | BreakerOpened | LineBlocked | QueueUnserved


def since(db: Session, moment: datetime) -> list[Alert]:
    """Kinds of letter come first, since many breakers open for one cause."""
    letters = db.rows(DeadLetter).filter(status=DeadLetter.Status.OPEN, died_at__gt=moment)
    unreported = letters.exclude(kind__in=_sent_within(db, _KIND_IS_NEW_AFTER))
    kinds = list(unreported.values_list("kind").annotate(size=Count("*"), latest=Max("pk")).order_by("-size"))
    examples = db.rows(DeadLetter).defer("traceback", "original").in_bulk([pk for *_, pk in kinds])
    opened = db.rows(Circuit).filter(state=Circuit.State.OPEN, changed_at__gt=moment).order_by("changed_at")
    breakers = opened.exclude(pk__in=_sent_within(db, _BREAKER_IS_NEW_AFTER))
    return [
        *(NewCause(kind, size, examples[pk]) for kind, size, pk in kinds if pk in examples),
        *map(BreakerOpened._make, breakers.values_list("pk", "policy", "partition")),
        *_blocked_lines(db, letters),
        *unserved_queues(db),
    ]


def _blocked_lines(db: Session, letters: QuerySet[DeadLetter]) -> list[LineBlocked]:
    ordered = letters.filter(job__position__isnull=False).exclude(
        policy__in=flow.continuing_policies(db.alias)
    )
    columns = ("job__line", "pk", "task_name", "job__tenant")
    found = {row[0]: LineBlocked._make(row) for row in ordered.order_by("-pk").values_list(*columns)}
    sent = set(_sent_within(db, _BREAKER_IS_NEW_AFTER)) if found else set()
    return [alert for alert in found.values() if alert.topic not in sent]


def unserved_queues(db: Session) -> list[QueueUnserved]:
    found = [
        QueueUnserved(digest("queue", each.queue), each.queue, each.runnable)
        for each in queues.unserved(db.alias, _QUEUE_IS_UNSERVED_AFTER)
    ]
    reported = set(_sent_within(db, _KIND_IS_NEW_AFTER).filter(topic__in=[each.topic for each in found]))
    return [each for each in found if each.topic not in reported]


def _sent_within(db: Session, seconds: float) -> QuerySet[SentAlert, str]:
    return db.rows(SentAlert).filter(noted_at__gt=times.now(-seconds)).values_list("topic", flat=True)
