"""Acting on all that matches some filters. A request only starts a batch; the workers carry it out."""

import logging
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from django.db import InterfaceError, OperationalError, transaction
from django.db.models import Q, QuerySet

from celery_resilient.core import durations
from celery_resilient.core.decision import Cause
from celery_resilient.core.records import State
from celery_resilient.core.text import label
from celery_resilient.masking import MASK
from django_celery_resilient import times
from django_celery_resilient.ledger.connection import session, write_alias
from django_celery_resilient.ledger.lanes import BATCH
from django_celery_resilient.models import Action, DeadLetter, ReplayBatch
from django_celery_resilient.operations import audit, bulk, canaries, jobs, letters
from django_celery_resilient.queries.filters import BY_KEY, Filters, JobFilters, LetterFilters

logger = logging.getLogger("celery_resilient")

Status = ReplayBatch.Status

_LOOK_AGAIN = 0.5
_CATCH_UP = 0.1
_A_PACED_ROUND = 1.0


class Operation(NamedTuple):
    filters: type[Filters[Any]]
    applies_to: Q
    run: Callable[..., int]
    bounded_by: str
    """The time that tells a row which was counted from one that came later."""


OPERATIONS: dict[str, Operation] = {
    ReplayBatch.Action.REPLAY: Operation(LetterFilters, letters.REPLAYABLE, letters.replay, "died_at"),
    ReplayBatch.Action.DISCARD: Operation(LetterFilters, letters.OPEN, letters.discard, "died_at"),
    ReplayBatch.Action.RUN_NOW: Operation(JobFilters, jobs.RUNNABLE, jobs.run_now, "created_at"),
    ReplayBatch.Action.POSTPONE: Operation(JobFilters, jobs.PENDING, jobs.postpone, "created_at"),
    ReplayBatch.Action.CANCEL: Operation(JobFilters, jobs.CANCELLABLE, jobs.cancel, "created_at"),
}


def matching(filters: Mapping[str, Any], action: str, as_of: datetime | None = None) -> QuerySet[Any]:
    """The rows that a batch would act on. Raises `BadFilter`."""
    operation = OPERATIONS[ReplayBatch.Action(action)]
    rows = operation.filters(filters).apply().using(write_alias())
    return rows.filter(operation.applies_to, **{f"{operation.bounded_by}__lte": as_of or times.now()})


def start(
    filters: Mapping[str, Any],
    *,
    action: str = "replay",
    as_of: datetime | None = None,
    per_second: float | None = None,
    actor: str = "",
    **options: Any,
) -> ReplayBatch:
    """Start on the rows that matched at `as_of`, which is when a person saw their count. Raises `ValueError`.

    `options` go to the action: `note` to discard and cancel, `seconds` to postpone, `start_over` and
    `from_step` to replay.
    """
    operation, as_of = OPERATIONS[ReplayBatch.Action(action)], as_of or times.now()
    stored = operation.filters(filters).stored()
    rows = matching(stored, action, as_of)
    operation.run(rows.none(), **options)  # A bad option fails here, and not in a worker.
    if "seconds" in options:
        options["seconds"] = durations.seconds(options["seconds"], "seconds")
    if "note" in options:
        options["note"] = audit.as_note(options["note"])
    batch = ReplayBatch(
        action=action,
        filters=stored,
        as_of=as_of,
        options=options,
        per_second=letters.checked_rate(per_second),
        actor=label(actor),
        total=rows.count(),
        status=Status.TRYING if action == ReplayBatch.Action.REPLAY else Status.RUNNING,
        due_at=times.now(),
    )
    if not batch.total:
        _end(batch, Status.DONE)
    with bulk.writing(using := write_alias()):
        batch.save(using=using)
        shown = stored | dict.fromkeys(stored.keys() & BY_KEY, MASK)  # The audit outlives an erased key.
        audit.record(using, Action.Verb.START_BATCH, batch, actor, filters=shown, total=batch.total)
    return batch


def stop(batch: ReplayBatch, *, actor: str = "") -> int:
    """Leave the rest of the batch undone. Returns 0 if it was already over."""
    with bulk.writing(using := write_alias()):
        batch.refresh_from_db(from_queryset=ReplayBatch.objects.using(using).select_for_update())
        if not batch.is_active:
            return 0
        _end(batch, Status.STOPPED, f"stopped by {actor}" if actor else "stopped from code")
        batch.save(using=using)
        audit.record(using, Action.Verb.STOP_BATCH, batch, actor, done=batch.done)
    return 1


def attend() -> None:
    """Take the batch that has waited longest one page on. The page commits with the batch's progress."""
    with session() as db, db.atomic():
        batch = db.free_rows(ReplayBatch).filter(due_at__lte=times.now()).order_by("due_at").first()
        if batch is None:
            return
        try:
            with transaction.atomic(db.alias):
                rows = matching(batch.filters, batch.action, batch.as_of).using(db.alias)
                go_on = _try_canaries if batch.status == Status.TRYING else _next_page
                go_on(batch, rows)
        except (InterfaceError, OperationalError):
            raise
        except Exception as error:
            logger.exception("%s cannot go on", batch)
            _end(batch, Status.HALTED, audit.as_note(f"{type(error).__name__}: {error}"))
        batch.save(using=db.alias)


def _try_canaries(batch: ReplayBatch, rows: QuerySet[DeadLetter]) -> None:
    if not batch.canaries:
        chosen = canaries.choose(rows)
        _act(batch, rows.filter(pk__in=chosen), len(chosen))
        # Those that were passed over are still open, and have not failed again.
        batch.canaries = list(_letters(rows, chosen).exclude(letters.OPEN).values_list("pk", flat=True))
        if not batch.canaries:
            batch.status = Status.RUNNING
        return
    passed, failed, pending = canaries.verdicts(_letters(rows, batch.canaries))
    if failed and failed >= passed + pending:
        _end(batch, Status.HALTED, f"{failed} of the first {len(batch.canaries)} failed again")
        logger.warning("%s has stopped itself: %s", batch, batch.why)
    elif passed > failed + pending or not pending:
        batch.status = Status.RUNNING
    else:
        batch.due_at = times.now(_LOOK_AGAIN)


def _next_page(batch: ReplayBatch, rows: QuerySet[Any]) -> None:
    if _is_ahead_of_the_workers(batch, rows):
        batch.due_at = times.now(_CATCH_UP)
        return
    size = min(max(int(batch.per_second * _A_PACED_ROUND), 1), BATCH) if batch.per_second else BATCH
    # A job can come to match after the count, by starting to wait. No more are touched than were confirmed.
    size = min(size, batch.total - batch.done)
    rest = (rows.filter(pk__gt=batch.cursor) if batch.cursor else rows).exclude(pk__in=batch.canaries)
    if page := list(rest.order_by("pk").values_list("pk", flat=True)[:size]):
        _act(batch, rows.filter(pk__in=page), len(page))
        batch.cursor = str(page[-1])
    if len(page) < size or batch.done >= batch.total:
        _end(batch, Status.DONE)


def _is_ahead_of_the_workers(batch: ReplayBatch, rows: QuerySet[Any]) -> bool:
    """Whether the previous page has yet to start. Waiting for it means that Stop leaves little under way."""
    if batch.action != ReplayBatch.Action.REPLAY or not batch.cursor:
        return False
    unsent = {"job__state": State.WAITING, "job__waiting_for": Cause.REPLAY, "job__due_at__lte": times.now()}
    return _letters(rows, [batch.cursor]).filter(**unsent).exists()


def _act(batch: ReplayBatch, rows: QuerySet[Any], size: int) -> None:
    paced = {"per_second": batch.per_second} if batch.action == ReplayBatch.Action.REPLAY else {}
    batch.due_at = times.now(size / batch.per_second if batch.per_second else 0)
    batch.done += OPERATIONS[batch.action].run(rows, actor=batch.actor, **batch.options, **paced)


def _letters(beside: QuerySet[Any], letter_ids: list[Any]) -> QuerySet[DeadLetter]:
    return DeadLetter.objects.using(beside.db).filter(pk__in=letter_ids)


def _end(batch: ReplayBatch, status: Status, why: str = "") -> None:
    batch.status, batch.why, batch.due_at, batch.finished_at = status, why, None, times.now()
