"""What the replay of a parent means for its children, and that of a child for its parent."""

from collections.abc import Collection
from uuid import UUID

from django.db.models import Exists, OuterRef, Q, QuerySet

from celery_resilient.core.states import CLOSED, State
from django_celery_resilient.ledger import children, pending_checks
from django_celery_resilient.models import DeadLetter, Fanout, Job, Step


def decided_parents(using: str, job_ids: Collection[UUID]) -> dict[UUID, UUID]:
    """The children whose failure an open parent has acted on, each with that parent.

    Such a child must not run alone: its parent may have undone the work that it belongs to.
    """
    own = dict(
        Job.objects.using(using).filter(pk__in=job_ids).exclude(fanout=None).values_list("pk", "fanout")
    )
    fanouts = Fanout.objects.using(using).filter(pk__in=set(filter(None, own.values())))
    parents = Job.objects.using(using).filter(pk__in=list(fanouts.values_list("job_id", flat=True)))
    unclosed = list(
        parents.exclude(state__in=CLOSED).select_for_update().order_by("pk").values_list("pk", flat=True)
    )
    joined = fanouts.filter(job_id__in=unclosed, status=Fanout.Status.JOINED, return_errors=False)
    parent_of = dict(joined.values_list("pk", "job_id"))
    return {child: parent_of[fanout] for child, fanout in own.items() if fanout in parent_of}


def with_children(using: str, job_ids: Collection[UUID]) -> set[UUID]:
    return set(_in_use(using).filter(job_id__in=job_ids).values_list("job_id", flat=True))


def would_repeat_unreplayable(using: str, job_id: UUID, *, starts_over: bool) -> bool:
    """Whether replaying the job needs another run of a descendant that must never be run again by hand."""
    fanouts = _in_use(using).filter(job_id=job_id)
    if not starts_over:
        handled = Step.objects.filter(job_id=job_id, slot=OuterRef("slot"))
        ended_it = Q(step__in=DeadLetter.objects.using(using).filter(job_id=job_id).values("step"))
        fanouts = fanouts.filter(ended_it | Exists(handled.filter(status=Step.Status.OPEN)))
    while ids := list(fanouts.values_list("pk", flat=True)):
        repeated = Job.objects.using(using).filter(fanout__in=ids).exclude(started_at=None)
        repeated = repeated if starts_over else repeated.exclude(state=State.SUCCEEDED)
        if repeated.filter(replayable=False).exists():
            return True
        fanouts = _in_use(using).filter(job__in=repeated)
    return False


def resume(using: str, parent_ids: Collection[UUID]) -> QuerySet[DeadLetter]:
    """Reopen the children of the steps that a replay has dropped, and return their open letters."""
    dropped = list(_dropped(using, parent_ids))
    for fanout in dropped:
        fanout.status = Fanout.Status.OPEN
        if fanout.children.filter(state__in=children.LOST).exists():
            fanout.total = None
        fanout.save(update_fields=["status", "total"])
    return _letters(using, dropped)


def start_over(using: str, parent_ids: Collection[UUID]) -> QuerySet[DeadLetter]:
    """Abandon the children of the steps that a replay has dropped, and return their open letters."""
    dropped = list(_dropped(using, parent_ids))
    _in_use(using).filter(pk__in=[each.pk for each in dropped]).update(status=Fanout.Status.ABANDONED)
    pending_checks.ask(using, {each.job_id for each in dropped})
    return _letters(using, dropped)


def _in_use(using: str) -> QuerySet[Fanout]:
    return Fanout.objects.using(using).filter(status__in=children.IN_USE)


def _dropped(using: str, parent_ids: Collection[UUID]) -> QuerySet[Fanout]:
    step = Step.objects.filter(job_id=OuterRef("job_id"), slot=OuterRef("slot"))
    return _in_use(using).filter(~Exists(step), job_id__in=parent_ids)


def _letters(using: str, fanouts: list[Fanout]) -> QuerySet[DeadLetter]:
    open_letters = DeadLetter.objects.using(using).filter(status=DeadLetter.Status.OPEN)
    return open_letters.filter(job__fanout__in=[each.pk for each in fanouts])
