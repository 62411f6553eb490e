"""Acting on all that matches some filters. A request only starts a batch; the workers carry it out."""

import logging
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from django.core.exceptions import ValidationError
from django.db import InterfaceError, OperationalError, transaction
from django.db.models import Q, QuerySet
from django.utils.translation import gettext as _

from celery_resilient.core import durations
from celery_resilient.core.rates import Rate, Window
from celery_resilient.core.text import label
from celery_resilient.masking import MASK
from django_celery_resilient import times
from django_celery_resilient.ledger import windows
from django_celery_resilient.ledger.connection import session, write_alias
from django_celery_resilient.ledger.session import BATCH, Session
from django_celery_resilient.models import Action, Counter, DeadLetter, ReplayBatch
from django_celery_resilient.operations import audit, batch_replay, bulk, jobs, letters
from django_celery_resilient.queries.descriptions import describe_cause
from django_celery_resilient.queries.filters import BY_KEY, Filters, JobFilters, LetterFilters

logger = logging.getLogger("celery_resilient")

Status = ReplayBatch.Status

_A_PACED_ROUND = 1.0
_CHANGING_FILTERS = {"state", "waiting_for", "gate", "attempt", "since", "until"}


class Operation(NamedTuple):
    filters: type[Filters[Any]]
    applies_to: Q
    run: Callable[..., int]


OPERATIONS: dict[str, Operation] = {
    ReplayBatch.Action.REPLAY: Operation(LetterFilters, letters.REPLAYABLE, letters.replay),
    ReplayBatch.Action.DISCARD: Operation(LetterFilters, letters.OPEN, letters.discard),
    ReplayBatch.Action.RUN_NOW: Operation(JobFilters, jobs.RUNNABLE, jobs.run_now),
    ReplayBatch.Action.POSTPONE: Operation(JobFilters, jobs.PENDING, jobs.postpone),
    ReplayBatch.Action.CANCEL: Operation(JobFilters, jobs.CANCELLABLE, jobs.cancel),
}


def matching(filters: Mapping[str, Any], action: str, as_of: datetime | None = None) -> QuerySet[Any]:
    """The rows that the action applies to, and that matched at `as_of` too. Raises `BadFilter`."""
    operation = OPERATIONS[ReplayBatch.Action(action)]
    chosen = operation.filters(filters)
    counted = _was_counted(chosen, action, as_of or times.now())
    return chosen.apply().using(write_alias()).filter(operation.applies_to, counted)


def start(
    filters: Mapping[str, Any],
    *,
    action: str = "replay",
    as_of: datetime | None = None,
    per_second: float | None = None,
    actor: str = "",
    **options: Any,
) -> ReplayBatch:
    """Start on the rows that matched at `as_of`, which is when a person saw their count.

    `options` go to the action: `note` to discard and cancel, `force` to cancel, `seconds` or `until` to
    postpone, `start_over` and `from_step` to replay.

    Raises `ValueError`, or `ValidationError` if the same batch is under way.
    """
    operation, as_of = OPERATIONS[ReplayBatch.Action(action)], as_of or times.now()
    stored = operation.filters(filters).stored()
    rows = matching(stored, action, as_of)
    operation.run(rows.none(), **options)  # A bad option fails here, and not in a worker.
    if "seconds" in options:
        options["seconds"] = durations.seconds(options["seconds"], "seconds")
    if "until" in options:
        options["until"] = jobs.end_of_postponement(until=options["until"]).isoformat()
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
        batch.end(Status.DONE)
    with bulk.writing(using := write_alias()):
        _refuse_twin(using, batch)
        batch.save(using=using)
        shown = _for_audit(operation.filters(stored))
        audit.record(using, Action.Verb.START_BATCH, batch, actor, filters=shown, total=batch.total)
    return batch


def stop(batch: ReplayBatch, *, actor: str = "") -> int:
    """Leave the rest of the batch undone. Returns 0 if it was already over."""
    with bulk.writing(using := write_alias()):
        batch.refresh_from_db(from_queryset=ReplayBatch.objects.using(using).select_for_update())
        if not batch.is_active:
            return 0
        batch.end(Status.STOPPED, f"stopped by {actor}" if actor else "stopped from code")
        batch.save(using=using)
        audit.record(using, Action.Verb.STOP_BATCH, batch, actor, done=batch.done)
    return 1


def resume(batch: ReplayBatch, *, actor: str = "") -> int:
    """Let a stopped batch go on with the rest, at its rate. Returns 0 if it has nothing to go on with.

    Raises `ValidationError` if the same batch has been started anew.
    """
    with bulk.writing(using := write_alias()):
        batch.refresh_from_db(from_queryset=ReplayBatch.objects.using(using).select_for_update())
        if not batch.can_continue:
            return 0
        _refuse_twin(using, batch)
        if batch.status == Status.HALTED:
            batch_replay.judge_afresh(batch)
        batch.status, batch.why, batch.finished_at = Status.RUNNING, "", None
        batch.due_at = times.now()
        batch.save(using=using)
        audit.record(using, Action.Verb.RESUME_BATCH, batch, actor, done=batch.done)
    return 1


def attend() -> None:
    """Take the batch that has waited longest one page on. The page commits with the batch's progress."""
    with session() as db, db.atomic():
        batch = db.unlocked_rows(ReplayBatch).filter(due_at__lte=times.now()).order_by("due_at").first()
        if batch is None:
            return
        try:
            with transaction.atomic(db.alias):
                _take_turn(db, batch)
        except (InterfaceError, OperationalError):
            raise
        except Exception as error:
            logger.exception("%s cannot go on", batch)
            batch.refresh_from_db()  # The page was rolled back, and its progress goes with it.
            batch.end(Status.HALTED, audit.as_note(f"{type(error).__name__}: {error}"))
        batch.save(using=db.alias)


def _take_turn(db: Session, batch: ReplayBatch) -> None:
    """Take the batch one round on if its rate allows, and say when it is next due."""
    rows = matching(batch.filters, batch.action, batch.as_of).using(db.alias)
    go_on = batch_replay.advance if batch.action == ReplayBatch.Action.REPLAY else _next_page
    size, batch.due_at = min(BATCH, batch.total - batch.done), times.now()
    if not batch.per_second:
        go_on(batch, rows, size, None)
        return
    with windows.pacing(db, f"batch:{batch.pk}", Rate.pace(batch.per_second, step=0)) as window:
        if window.room:
            go_on(batch, rows, min(size, Rate.pace(batch.per_second, _A_PACED_ROUND).starts), window)
        if batch.is_active:
            batch.due_at = max(batch.due_at, times.moment(window.opens_at))


def _next_page(batch: ReplayBatch, rows: QuerySet[Any], size: int, window: Window | None) -> None:
    rest = rows.filter(pk__gt=batch.cursor) if batch.cursor else rows
    if page := list(rest.order_by("pk").values_list("pk", flat=True)[:size]):
        if window:
            for _row in page:
                window.reserve()
        batch.done += OPERATIONS[batch.action].run(
            rows.filter(pk__in=page), actor=batch.actor, **batch.options
        )
        batch.cursor = str(page[-1])
    if len(page) < size or batch.done >= batch.total:
        batch.end(Status.DONE)


def _was_counted(filters: Filters[Any], action: str, as_of: datetime) -> Q:
    """Tells a row that matched at `as_of` from one that has come to match since."""
    if filters.model is DeadLetter:
        return Q(died_at__lte=as_of)
    existed, unchanged = Q(created_at__lte=as_of), Q(updated_at__lte=as_of)
    if "ids" in filters.values:
        return existed
    if action == ReplayBatch.Action.CANCEL and not _CHANGING_FILTERS & filters.values.keys():
        return existed & (Q(replays=0) | unchanged)  # Only a replay makes an older job cancellable.
    return unchanged


def _refuse_twin(using: str, batch: ReplayBatch) -> None:
    """Two batches on the same rows would double the rate, and stopping one would not stop the work."""
    Counter.locked("batches", using)
    active = ReplayBatch.objects.using(using).filter(action=batch.action, due_at__isnull=False)
    if twin := next((other for other in active if other.filters == batch.filters), None):
        problem = _("%s is already under way with the same filters. Stop it first, or wait for it.")
        raise ValidationError(problem % twin)


def _for_audit(filters: Filters[Any]) -> dict[str, str]:
    """The filters in words. Keys are left out, since the audit outlives a job that is erased."""
    shown = filters.stored()
    if "kind" in shown:
        shown["kind"] = describe_cause(shown["kind"])
    if "ids" in shown:
        shown["ids"] = f"{len(filters.values['ids'])} selected"
    return shown | dict.fromkeys(shown.keys() & BY_KEY, MASK)
