"""Which of its saved steps a replayed job keeps."""

import re
from collections import defaultdict
from collections.abc import Mapping
from uuid import UUID

from django.db.models import Exists, F, OuterRef, Q

from celery_resilient.core.text import digest, label
from django_celery_resilient import times
from django_celery_resilient.models import Job, Step

_FIRST = 0
_ENDING = (Step.Status.FAILED, Step.Status.CANCELLED)
"""A deadline leaves the step at which it stopped the job as cancelled."""
_WITHIN_AN_ITEM = re.compile(r"item \d+/")


def rewind(using: str, ended_by: Mapping[UUID, str], *, start_over: bool, from_step: str | None) -> None:
    """Ready locked jobs' steps for a replay. `ended_by` names the step whose failure ended each job."""
    steps = Step.objects.using(using).filter(job_id__in=ended_by)
    if not steps.exists():
        return
    if start_over:
        _drop_from(using, dict.fromkeys(ended_by, _FIRST))
        return
    failed = _failed_positions(using, ended_by)
    if from_step is None:
        compensated = {job: _beginning(using, job, ended_by[job]) for job in _with_steps_done(using, failed)}
        _drop_from(using, failed | compensated)
    else:
        chosen = positions_of(using, list(ended_by), from_step)
        _drop_from(using, {job: min(at, failed.get(job, at)) for job, at in chosen.items()})
    under_way = steps.filter(status=Step.Status.OPEN)
    under_way.update(failures=0, started_at=times.now())
    # A sleep that has its end is taken to be over, so one that was cut short begins again.
    under_way.filter(until__gt=times.now()).update(until=None)


def has_reached(key: str) -> Exists:
    """The letters whose jobs have a step of that key."""
    return Exists(Step.objects.filter(job_id=OuterRef("job_id"), slot=digest(label(key))))


def is_compensated() -> Q:
    """The letters that a plain replay starts over, because steps finished after the one that ended them."""
    failed = Step.objects.filter(job_id=OuterRef("job_id"), key=OuterRef("step"), status__in=_ENDING)
    followed = failed.filter(job__steps__status=Step.Status.DONE, job__steps__position__gt=F("position"))
    return ~Q(step="") & Q(Exists(followed))


def positions_of(using: str, job_ids: list[UUID], key: str) -> dict[UUID, int]:
    """Where the step of that key comes, in each of the jobs that has reached it."""
    steps = Step.objects.using(using).filter(job_id__in=job_ids, slot=digest(label(key)))
    return dict(steps.values_list("job_id", "position"))


def _failed_positions(using: str, ended_by: Mapping[UUID, str]) -> dict[UUID, int]:
    """Other failed steps were handled by the body, and stay as they are."""
    failed = Step.objects.using(using).filter(job_id__in=ended_by, status__in=_ENDING)
    places = failed.values_list("job_id", "key", "position")
    return {job: at for job, key, at in places if ended_by[job] == key}


def _beginning(using: str, job_id: UUID, key: str) -> int:
    """Where the work that a step is part of begins: the job, or one item of a chunk."""
    if not (item := _WITHIN_AN_ITEM.match(key)):
        return _FIRST
    within = Step.objects.using(using).filter(job_id=job_id, key__startswith=item[0])
    return min(within.values_list("position", flat=True))


def _with_steps_done(using: str, positions: Mapping[UUID, int]) -> set[UUID]:
    done = Step.objects.using(using).filter(_from(positions), status=Step.Status.DONE)
    return set(done.order_by().values_list("job_id", flat=True).distinct())


def _drop_from(using: str, positions: Mapping[UUID, int]) -> None:
    # A finished step that runs again must not be taken for a repeat by the service that it calls.
    repeating = Job.objects.using(using).filter(pk__in=_with_steps_done(using, positions))
    repeating.update(restarts=F("restarts") + 1)
    Step.objects.using(using).filter(_from(positions)).delete()


def _from(positions: Mapping[UUID, int]) -> Q:
    alike = defaultdict(list)
    for job, position in positions.items():
        alike[position].append(job)
    each = (Q(job_id__in=jobs, position__gte=position) for position, jobs in alike.items())
    return Q(Q(job_id__in=[]), *each, _connector=Q.OR)
