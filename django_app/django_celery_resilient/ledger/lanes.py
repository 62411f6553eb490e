"""Lanes, and the moves that put jobs into them.

A lane is the waiting jobs of one app, policy and queue. Each is served apart, so that one's backlog
does not delay another.
"""

from collections import defaultdict
from functools import lru_cache
from typing import Any

from django.db.models import QuerySet

from celery_resilient.core.records import State
from celery_resilient.core.text import digest
from django_celery_resilient import times
from django_celery_resilient.models import Job

BATCH = 500
UNHELD: dict[str, Any] = {"token": None, "worker": None, "gate": None}


@lru_cache(maxsize=1024)
def lane_of(app: str, policy: str, queue: str) -> str:
    return prefix_of(app) + digest(policy, queue)


def untold_lane(app: str) -> str:
    """Where cancelled jobs wait until Celery has been told."""
    return prefix_of(app) + "cancelled"


@lru_cache(maxsize=16)
def prefix_of(app: str) -> str:
    return digest(app)


def make_due(jobs: QuerySet[Job], **changes: Any) -> int:
    """Set jobs waiting, due now unless `changes` says otherwise. The caller has locked the rows."""
    lanes = defaultdict(list)
    for job_id, *lane in jobs.values_list("id", "app", "policy", "queue"):
        lanes[lane_of(*lane)].append(job_id)
    now = times.now()
    changes = {"state": State.WAITING, "due_at": now, "updated_at": now, "deliveries": 0} | UNHELD | changes
    rows = Job.objects.using(jobs.db)
    return sum(rows.filter(pk__in=ids).update(lane=lane, **changes) for lane, ids in lanes.items())


def release_held(using: str, gate: str, most: int) -> int:
    """Make due the jobs that a gate has held for longest. The caller is in a transaction."""
    return make_due(
        Job.objects.using(using).select_for_update().filter(gate=gate).order_by("updated_at")[:most]
    )
