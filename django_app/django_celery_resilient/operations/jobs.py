"""Moving, cancelling and erasing jobs."""

from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Any
from uuid import UUID

from django.db import connections
from django.db.models import DateTimeField, Q, QuerySet, Value
from django.db.models.functions import Greatest

from celery_resilient.core import clock, durations, states
from celery_resilient.core.decision import Cause
from celery_resilient.core.states import State
from celery_resilient.core.text import hidden, label
from celery_resilient.masking import MASK
from django_celery_resilient import times
from django_celery_resilient.ledger import cancelling, pruning, transitions, workflows
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.ledger.session import Session
from django_celery_resilient.models import Action, Job, ReplayBatch, Submission
from django_celery_resilient.operations import audit, bulk, families
from django_celery_resilient.queries import deadlines
from django_celery_resilient.queries.filters import BY_KEY
from django_celery_resilient.queries.spelling import spellings

RUNNABLE = Q(state__in=(State.WAITING, State.UNNOTIFIED))
"""A held job would only be held again: resume its pause or reset its breaker."""
PENDING = Q(state__in=states.PENDING)
"""A job that has its outcome, and waits only to notify Celery, is past postponing or cancelling."""
CANCELLABLE = cancelling.cancellable(force=True)
"""Without force, a job that has been asked to stop already is passed over."""
ERASABLE = Q(state__in=(*states.CLOSED, State.DEAD))


def run_now(jobs: QuerySet[Job], *, actor: str = "", progress: bulk.Progress | None = None) -> int:
    """End the waiting jobs' waits, and count them."""
    return bulk.apply(bulk.narrowed(jobs, RUNNABLE), partial(_run_now, actor=actor), progress)


def postpone(
    jobs: QuerySet[Job],
    seconds: durations.Duration | None = None,
    *,
    until: datetime | str | None = None,
    actor: str = "",
    progress: bulk.Progress | None = None,
) -> int:
    """Keep the jobs from running for `seconds` from now, or `until` a time, and count those that moved.

    A job is passed over if it is already due later, or if it would expire or pass its deadline meanwhile.
    """
    end = end_of_postponement(seconds, until)
    change = partial(_postpone, until=end, condition=postponable(end), actor=actor)
    return bulk.apply(bulk.narrowed(jobs, PENDING), change, progress)


def end_of_postponement(
    seconds: durations.Duration | None = None, until: datetime | str | None = None
) -> datetime:
    """The time to which jobs are postponed, given as a wait or as a moment.

    `until` may be ISO 8601 text, as a batch stores it. Raises `ValueError`.
    """
    if until is None:
        return times.now(durations.seconds(seconds, "seconds"))
    end = times.epoch(datetime.fromisoformat(until) if isinstance(until, str) else until)
    if end <= clock.now():
        raise ValueError("Jobs can be postponed only until a time in the future.")
    return times.moment(end)


def postponable(until: datetime) -> Q:
    """A child that its parent holds back is not, because it would then run at that time regardless."""
    return PENDING & ~Q(waiting_for=Cause.PARENT) & ~_due_after(until) & ~deadlines.ending_by(until)


def not_postponable(jobs: QuerySet[Job], until: datetime) -> tuple[int, int]:
    """How many of the pending jobs are already due later, and how many others would not last until then."""
    pending = jobs.filter(PENDING)
    would_end = pending.exclude(_due_after(until)).filter(deadlines.ending_by(until))
    return pending.filter(_due_after(until)).count(), would_end.count()


def replays_among(jobs: QuerySet[Job]) -> int:
    """How many of the jobs are replays. Cancelling one opens its dead letter again."""
    return jobs.filter(replays__gt=0).count()


def cancel(
    jobs: QuerySet[Job],
    *,
    force: bool = False,
    note: str = "",
    actor: str = "",
    progress: bulk.Progress | None = None,
) -> int:
    """Cancel the jobs, and count them.

    One that has finished steps gets `Cancelled` at its next step, unless it is by `force`. Any other that is
    running ends its attempt, and gets no other.
    """
    change = partial(_cancel, force=force, note=note, actor=actor)
    return bulk.apply(bulk.narrowed(jobs, cancelling.cancellable(force=force)), change, progress)


def with_key(key: str) -> QuerySet[Job]:
    if not key.strip():
        raise ValueError("the key is empty")
    return Job.objects.using(write_alias()).filter(key=label(key.strip()))


def erase(key: str, *, actor: str = "") -> int:
    """Delete the finished and dead jobs of that key with all that is known of them, and count them.

    Jobs that are still under way stay: cancel them first.
    """
    jobs, key = with_key(key), label(key.strip())
    _erase_from_batches(key)
    # The admin's stored answers lead back to lists, whose addresses may have the key.
    Submission.objects.using(write_alias()).filter(answer__isnull=False).delete()
    return bulk.apply(jobs, partial(_erase, key=key, actor=actor))


def prunable() -> QuerySet[Job]:
    return Job.objects.using(write_alias()).filter(pruning.due(*states.CLOSED))


def prune(*, actor: str = "", progress: bulk.Progress | None = None) -> int:
    """Delete the closed jobs whose time is up, and count them.

    None can go sooner: a finished job's row is what tells a late duplicate of its message from a new job.
    """
    pruned = 0
    for state in states.CLOSED:
        while count := pruning.prune_page(state):
            pruned += count
            if progress:
                progress(count)
    while pruning.prune_audit_page():
        pass
    pruning.prune_records()
    if pruned:
        audit.record(write_alias(), Action.Verb.PRUNE, "closed jobs", actor, count=pruned)
    return pruned


def _locked(using: str, job_ids: Sequence[UUID], condition: Q) -> tuple[QuerySet[Job], list[UUID]]:
    jobs = Job.objects.using(using)
    qualified = jobs.select_for_update().filter(condition, pk__in=job_ids).order_by("pk")
    found = list(qualified.values_list("pk", flat=True))
    return jobs.filter(pk__in=found), found


def _due_after(moment: datetime) -> Q:
    return Q(state=State.WAITING, due_at__gte=moment)


def _run_now(using: str, job_ids: Sequence[UUID], *, actor: str) -> int:
    jobs, found = _locked(using, job_ids, RUNNABLE)
    audit.record_jobs(using, Action.Verb.RUN_NOW, found, actor)
    return transitions.make_due(jobs)


def _postpone(using: str, job_ids: Sequence[UUID], *, until: datetime, condition: Q, actor: str) -> int:
    jobs, found = _locked(using, job_ids, condition)
    audit.record_jobs(using, Action.Verb.POSTPONE, found, actor, until=until.isoformat(timespec="seconds"))
    # Only a waiting job's timer says when it runs.
    jobs.exclude(state=State.WAITING).update(due_at=until)
    later = Greatest("due_at", Value(until, DateTimeField()))
    return transitions.make_due(jobs, later)


def _cancel(using: str, job_ids: Sequence[UUID], *, force: bool, note: str, actor: str) -> int:
    jobs, found = _locked(using, job_ids, cancelling.cancellable(force=force))
    audit.record_jobs(using, Action.Verb.CANCEL, found, actor, note, **({"force": True} if force else {}))
    count = cancelling.cancel(jobs, force=force)
    for parent in families.with_children(using, found):
        workflows.attend(Session(connections[using], own=False), parent)
    return count


def _erase_from_batches(key: str) -> None:
    """A mask in the key's place matches nothing, so a batch that is under way does no more."""
    with bulk.writing(using := write_alias()):
        batches = ReplayBatch.objects.using(using).select_for_update()
        for batch in batches.filter(filters__has_any_keys=sorted(BY_KEY)):
            filters = batch.filters
            if named := [name for name in BY_KEY & filters.keys() if key in spellings(filters[name])]:
                batches.filter(pk=batch.pk).update(filters=filters | dict.fromkeys(named, MASK))


def _erase(using: str, job_ids: Sequence[Any], *, key: str, actor: str) -> int:
    jobs, _ = _locked(using, job_ids, ERASABLE)
    # MySQL's collations take "Ann" for "ann", and erasing cannot be undone.
    found = [pk for pk, own in jobs.values_list("pk", "key") if own in (key, hidden(key))]
    Action.objects.using(using).filter(job_id__in=found).update(note="")
    audit.record_jobs(using, Action.Verb.ERASE, found, actor)
    return pruning.delete_jobs(Session(connections[using], own=False), [pk.hex for pk in found])
