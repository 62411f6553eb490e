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
from django_celery_resilient.queries import index_prefixes, startable
from django_celery_resilient.queries.startable import Startable

UNSERVED_AFTER = 60
"""Seconds for which a queue's workers may be away, as in a restart, before people are told."""


class Backlog(NamedTuple):
    queue: str
    runnable: int = 0
    """Its due jobs that a free worker could start."""
    oldest_seconds: float = 0
    """How long its oldest runnable job has been due."""
    workers: int = 0
    blocked: int = 0
    """Its other due jobs, which wait for a limit or for their turn in a line."""


def backlogs(using: str) -> list[Backlog]:
    """Each queue that has runnable jobs or has ever had a worker, in order of name."""
    workers = _live_workers(using)
    known = {*ServedQueue.objects.using(using).values_list("name", flat=True), *workers}
    found = {name: Backlog(name) for name in known} | _count(_due(using), startable.by_lane())
    return [each._replace(workers=workers[name]) for name, each in sorted(found.items())]


def unserved(using: str, waited: float = UNSERVED_AFTER) -> list[Backlog]:
    """The queues that no live worker serves, and in which a job has been due for over `waited` seconds.

    All their due jobs count as runnable. It reads no job of a queue that has a worker, so it stays quick
    behind a large backlog.
    """
    workers, jobs = _live_workers(using), Job.objects.using(using).filter(state__in=CLAIMABLE)
    prefixes = [
        Q(**dict(zip(JOB_INDEX_PREFIX, prefix, strict=True)))
        for prefix in index_prefixes.find(jobs, JOB_INDEX_PREFIX)
        if prefix[0] in CLAIMABLE and prefix[JOB_INDEX_PREFIX.index("queue")] not in workers
    ]
    if not prefixes:
        return []
    found = _count(_due(using).filter(Q(*prefixes, _connector=Q.OR)), {}).values()
    return sorted(each for each in found if each.oldest_seconds > waited)


def _live_workers(using: str) -> Counter[str]:
    served = Worker.objects.using(using).filter(ALIVE).values_list("queues", flat=True)
    return Counter(name for queues in served for name in queues)


def _due(using: str) -> QuerySet[Job]:
    """The due jobs that wait for a worker of their queue.

    Any worker publishes a job that only the broker can deliver, so such a job waits for no queue.
    """
    due = Q(state=State.QUEUED) | Q(state__in=CLAIMABLE, due_at__lte=times.now())
    return Job.objects.using(using).filter(due, via_broker=False)


def _count(jobs: QuerySet[Job], restricted: dict[tuple[str, str], Startable]) -> dict[str, Backlog]:
    found: dict[str, Backlog] = {}
    lanes = jobs.order_by().values_list("queue", "state", "lane").annotate(Count("pk"), Min("due_at"))
    for name, state, lane, count, due_at in lanes:
        free = restricted.get((state, lane), Startable(count, times.epoch(due_at)))
        runnable, so_far = min(free.jobs, count), found.get(name, Backlog(name))
        found[name] = so_far._replace(
            runnable=so_far.runnable + runnable,
            oldest_seconds=round(max(clock.now() - free.due_at, so_far.oldest_seconds), 3),
            blocked=so_far.blocked + count - runnable,
        )
    return found
