"""Lanes, and what a worker knows and asks when it claims from them."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from celery_resilient.core.grouping import Grouping
from celery_resilient.core.states import State
from celery_resilient.core.text import digest

POLL = 0.5
"""Seconds between an idle worker's looks at the agenda."""

ANNOUNCE_REVOCATIONS = "revocations"
"""The one duty on the agenda that needs Celery, so that a worker performs it itself."""

EXACT_PRIORITY_HEADER = "resilient_priority"
"""A priority of `django.tasks`, from -100 to 100, which means the same on every broker."""

EXACT_PRIORITY_ZERO = 1000
"""Such a priority is stored with this added, which sets it apart from a broker's own, from 0 to 255."""


class Lane(NamedTuple):
    """The jobs of one task, queue and priority that are in one claimable state, in order of `due_at`.

    Workers choose among lanes, so that a backlog in one never has to be read past to reach another.
    """

    state: State
    id: str
    app: str
    queue: str
    task_name: str
    priority: int
    via_broker: bool
    policy: str
    """The policy of its first job. A worker that has the task goes by its own code instead."""
    needs_keys: str | None = None
    grouping: str | None = None


@lru_cache(maxsize=4096)
def lane_id(
    app: str,
    queue: str,
    task_name: str,
    priority: int,
    via_broker: bool,
    needs_keys: str | None = None,
    grouping: str | None = None,
) -> str:
    """The digest by which a job's row names its lane."""
    keys = (needs_keys or "").split()
    return digest(app, queue, task_name, str(priority), "broker" if via_broker else grouping or "", *keys)


class Agenda(NamedTuple):
    """When the ledger next needs a worker, found in one query."""

    revision: int
    """Grows with every change to a policy, pause or breaker."""
    lanes: dict[Lane, float]
    duties: dict[str, float]


@dataclass(slots=True)
class Rotation:
    """How far one worker has got in going round a lane's tenants and lines."""

    grouping: Grouping
    tenant: str = ""
    lines: dict[str, str] = field(default_factory=dict)
    """The last line served, for each tenant that has several."""
    blocked: set[tuple[str, str]] = field(default_factory=set)
    """The tenants and lines that it has passed since it last claimed a job."""


class Demand(NamedTuple):
    """What a worker asks of a lane under flow control."""

    most: int
    free_slots: int
    rotation: Rotation | None
