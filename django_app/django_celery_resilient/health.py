"""Whether anything needs a person. It reads only the database, so it works when no worker does."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from django.db.models import QuerySet

from celery_resilient.core.durations import in_words
from django_celery_resilient import maintenance, times
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import Circuit, DeadLetter, Pause
from django_celery_resilient.queries import flow, missing_keys, overview, queues


@dataclass(frozen=True, kw_only=True)
class Limits:
    """In seconds."""

    new_letters: float = 24 * 3600
    overdue: float = 300
    unclaimed: float = queues.UNSERVED_AFTER
    stalled: float = 120
    open_breaker: float = 1800
    forgotten_pause: float = 6 * 3600


class Finding(NamedTuple):
    check: str
    ok: bool
    found: int
    summary: str


def examine(limits: Limits) -> list[Finding]:
    workers = overview.live_workers().count()
    return [
        _none_of(
            "new_letters",
            f"Open letters of the last {in_words(limits.new_letters)}",
            DeadLetter.objects.filter(
                status=DeadLetter.Status.OPEN, died_at__gt=times.now(-limits.new_letters)
            ),
        ),
        _none_of("overdue", f"Jobs over {in_words(limits.overdue)} late", overview.overdue(limits.overdue)),
        _naming(
            "unclaimed",
            "Queues with due jobs and no worker",
            [each.queue for each in queues.unserved(write_alias(), limits.unclaimed)],
        ),
        _naming(
            "stalled",
            f"Live workers that have done nothing for over {in_words(limits.stalled)}",
            [worker.hostname for worker in overview.live_workers() if worker.inactive_for > limits.stalled],
        ),
        _none_of(
            "open_breaker",
            f"Breakers open for over {in_words(limits.open_breaker)}",
            # One that has no job to probe with stays open until the next comes, and holds nothing.
            Circuit.objects.filter(
                state=Circuit.State.OPEN, changed_at__lt=times.now(-limits.open_breaker), due_at__isnull=False
            ),
        ),
        _none_of(
            "forgotten_pause",
            f"Pauses with no end, over {in_words(limits.forgotten_pause)} old",
            Pause.objects.filter(until=None, created_at__lt=times.now(-limits.forgotten_pause)),
        ),
        _none_of("blocked_lines", "Lines that a dead letter blocks", flow.blocking_jobs()),
        _missing_keys(),
        Finding("heartbeats", bool(workers), workers, f"Live workers: {workers:,}"),
    ]


def _missing_keys() -> Finding:
    found = missing_keys.unreadable_jobs(maintenance.agenda().lanes)
    lacking = (
        f"; {name} lacks key {key_id}, for {jobs:,} waiting" for (name, key_id), jobs in sorted(found.items())
    )
    workers = len({name for name, _ in found})
    return Finding(
        "missing_keys",
        not found,
        workers,
        f"Workers that lack an encryption key: {workers:,}{''.join(lacking)}",
    )


def _naming(check: str, words: str, names: list[str]) -> Finding:
    return Finding(check, not names, len(names), f"{words}: {', '.join(names) or 0}")


def _none_of(check: str, words: str, rows: QuerySet[Any]) -> Finding:
    count = rows.using(write_alias()).count()
    return Finding(check, not count, count, f"{words}: {count:,}")
