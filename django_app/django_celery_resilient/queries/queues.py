"""The runnable jobs of each queue, and the queues that no worker serves."""

from collections import Counter
from typing import NamedTuple

from django.db.models import Count, Min, Q, QuerySet

from celery_resilient.core import clock
from celery_resilient.core.states import CLAIMABLE, State
from django_celery_resilient import times
from django_celery_resilient.models import Job, ServedQueue, Worker
from django_celery_resilient.models.fleet import ALIVE
from django_celery_resilient.models.job import JOB_INDEX_PREFIX
from django_celery_resilient.queries import index_prefixes

UNSERVED_AFTER = 60
"""Seconds for which a queue's workers may be away, as in a restart, before people are told."""


class Backlog(NamedTuple):
    queue: str
    runnable: int = 0
    """Its due jobs, including those that a limit or an ordered line keeps from starting."""
    oldest_seconds: float = 0
    """How long its oldest runnable job has been due."""
    workers: int = 0


def backlogs(using: str) -> list[Backlog]:
    """Each queue that has runnable jobs or has ever had a worker, in order of name."""
    workers = _live_workers(using)
    known = {*ServedQueue.objects.using(using).values_list("name", flat=True), *workers}
    found = {name: Backlog(name) for name in known} | {each.queue: each for each in _count(_runnable(using))}
    return [each._replace(workers=workers[name]) for name, each in sorted(found.items())]


def unserved(using: str, waited: float = UNSERVED_AFTER) -> list[Backlog]:
    """The queues that no live worker serves, and in which a job has been due for over `waited` seconds.

    It reads no job of a queue that has a worker, so it stays quick behind a large backlog.
    """
    workers, jobs = _live_workers(using), Job.objects.using(using).filter(state__in=CLAIMABLE)
    prefixes = [
        Q(**dict(zip(JOB_INDEX_PREFIX, prefix, strict=True)))
        for prefix in index_prefixes.find(jobs, JOB_INDEX_PREFIX)
        if prefix[0] in CLAIMABLE and prefix[JOB_INDEX_PREFIX.index("queue")] not in workers
    ]
    if not prefixes:
        return []
    found = _count(_runnable(using).filter(Q(*prefixes, _connector=Q.OR)))
    return sorted(each for each in found if each.oldest_seconds > waited)


def _live_workers(using: str) -> Counter[str]:
    served = Worker.objects.using(using).filter(ALIVE).values_list("queues", flat=True)
    return Counter(name for queues in served for name in queues)


def _runnable(using: str) -> QuerySet[Job]:
    """The due jobs that wait for a worker of their queue.

    Any worker publishes a job that only the broker can deliver, so such a job waits for no queue.
    """
    due = Q(state=State.QUEUED) | Q(state__in=CLAIMABLE, due_at__lte=times.now())
    return Job.objects.using(using).filter(due, via_broker=False)


def _count(jobs: QuerySet[Job]) -> list[Backlog]:
    groups = jobs.order_by().values_list("queue").annotate(Count("pk"), Min("due_at"))
    return [
        Backlog(name, count, round(max(clock.now() - times.epoch(due_at), 0), 3))
        for name, count, due_at in groups
    ]
