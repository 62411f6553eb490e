"""One round of a replay batch: the canaries first, then a page of each cause that is not failing again."""

import logging

from django.db.models import Max, QuerySet

from celery_resilient.core.decision import Cause
from celery_resilient.core.rates import Window
from celery_resilient.core.states import State
from django_celery_resilient import times
from django_celery_resilient.models import BatchLetter, DeadLetter, ReplayBatch
from django_celery_resilient.operations import canaries, letters
from django_celery_resilient.operations.canaries import CauseProgress, Verdict

logger = logging.getLogger("celery_resilient")

Status = ReplayBatch.Status

_LOOK_AGAIN = 0.5
_CATCH_UP = 0.1


def advance(batch: ReplayBatch, rows: QuerySet[DeadLetter], page_size: int, window: Window | None) -> None:
    """Take the batch one round further.

    `rows` are the letters that the batch has yet to replay. The caller saves the batch.
    """
    batch.causes = batch.causes or canaries.causes_of(rows, int(batch.cursor or 0))
    if batch.status == Status.TRYING and batch.canaries:
        _judge_canaries(batch)
    elif batch.status == Status.TRYING:
        batch.canaries = _replay(batch, rows, canaries.choose(rows, batch.causes), window)
        batch.status = Status.TRYING if batch.canaries else Status.RUNNING
    elif _is_ahead_of_the_workers(batch):
        batch.due_at = times.now(_CATCH_UP)
    else:
        _next_page(batch, rows.exclude(pk__in=batch.canaries), page_size, window)


def judge_afresh(batch: ReplayBatch) -> None:
    """Forget the failures of a batch that has stopped itself, so that each cause gets a new trial."""
    replayed = BatchLetter.objects.using(batch._state.db).filter(batch=batch)
    latest = replayed.aggregate(latest=Max("pk"))["latest"] or 0
    for cause in batch.causes:
        cause.update(judged_after=latest, failure="")


def _judge_canaries(batch: ReplayBatch) -> None:
    verdicts = canaries.of_canaries(batch)
    if Verdict.PASSED in verdicts or len(batch.causes) > canaries.MOST or not verdicts:
        batch.status = Status.RUNNING
    elif Verdict.PENDING not in verdicts:
        _halt(batch, f"{len(verdicts)} of the first {len(batch.canaries)} failed again")
    else:
        batch.due_at = times.now(_LOOK_AGAIN)


def _next_page(batch: ReplayBatch, rows: QuerySet[DeadLetter], size: int, window: Window | None) -> None:
    page: list[int] = []
    for cause in filter(_goes_on, batch.causes):
        if len(page) < size:
            page += _take(batch, cause, rows, size - len(page))
    if page:
        _replay(batch, rows, page, window)
    else:
        batch.due_at = times.now(_LOOK_AGAIN)
    if batch.done >= batch.total or not any(map(_goes_on, batch.causes)):
        _finish(batch)


def _goes_on(cause: CauseProgress) -> bool:
    return not (cause["finished"] or cause["failure"])


def _take(batch: ReplayBatch, cause: CauseProgress, rows: QuerySet[DeadLetter], room: int) -> list[int]:
    """The cause's next letters, as many as its record allows. It also notes the cause's end or failure."""
    verdicts = canaries.of_cause(batch, cause)
    failure = canaries.failure(verdicts)
    size = 0 if failure else min(room, canaries.allowance(verdicts))
    rest = rows.filter(kind=cause["kind"], pk__gt=cause["cursor"]).order_by("pk")
    found = list(rest.values_list("pk", flat=True)[: size + 1])
    cause["finished"] = len(found) <= size
    cause["failure"] = "" if cause["finished"] else failure
    cause["cursor"] = max(found[:size], default=cause["cursor"])
    return found[:size]


def _replay(
    batch: ReplayBatch, rows: QuerySet[DeadLetter], letter_ids: list[int], window: Window | None
) -> list[int]:
    """Replay the letters, and return those that were not passed over."""
    chosen = rows.filter(pk__in=letter_ids)
    batch.done += letters.replay(chosen, actor=batch.actor, window=window, **batch.options)
    replayed = DeadLetter.objects.using(rows.db).filter(pk__in=letter_ids, status=DeadLetter.Status.REPLAYING)
    kinds = dict(replayed.order_by("pk").values_list("pk", "kind"))
    BatchLetter.objects.using(rows.db).bulk_create(
        BatchLetter(batch_id=batch.pk, letter_id=pk, kind=kind) for pk, kind in kinds.items()
    )
    batch.cursor = str(max(kinds)) if kinds and batch.status == Status.RUNNING else batch.cursor
    return list(kinds)


def _is_ahead_of_the_workers(batch: ReplayBatch) -> bool:
    """Whether the previous page has yet to start. Waiting for it means that Stop leaves little under way."""
    unsent = {"job__state": State.WAITING, "job__waiting_for": Cause.REPLAY, "job__due_at__lte": times.now()}
    return DeadLetter.objects.using(batch._state.db).filter(pk=int(batch.cursor or 0), **unsent).exists()


def _finish(batch: ReplayBatch) -> None:
    failures = [cause["failure"] for cause in batch.causes if cause["failure"]]
    if not failures:
        batch.end(Status.DONE)
    elif len(batch.causes) == 1:
        _halt(batch, failures[0])
    else:
        _halt(batch, f"{len(failures)} of {len(batch.causes)} causes failed again")


def _halt(batch: ReplayBatch, why: str) -> None:
    batch.end(Status.HALTED, why)
    logger.warning("%s has stopped itself: %s", batch, why)
