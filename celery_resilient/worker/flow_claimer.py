"""A worker's side of flow control: claiming from lanes that have limits, tenants or lines."""

import math
import time
from collections.abc import Collection
from typing import Any

from celery_resilient.core import clock, grouping
from celery_resilient.core.lanes import Demand, Lane, Rotation
from celery_resilient.core.records import Claim
from celery_resilient.core.states import State
from celery_resilient.ledger import ledger
from celery_resilient.policy import Policy

_QUICK = 2
"""A limited job is claimed only into a free slot, unless a quick pool wants this many ahead."""
_LOOK_AGAIN = 0.1
_LOOKING_SHARE, _MOST_LOOKING_SHARE = 0.1, 0.5
"""The share of its time that a worker spends on a blocked lane: unprompted, and however often prompted."""


def applies(lane: Lane, task: Any, policy: Policy) -> bool:
    if lane.state is State.UNNOTIFIED:
        return False
    is_paced = lane.state is State.WAITING and policy.release_per_second
    return bool(is_paced or policy.limits(with_tenant=False) or grouping.of(task))


class FlowClaimer:
    """Remembers how far it has gone round each lane's tenants, and when to look again at a blocked lane."""

    def __init__(self, worker_id: str, *, is_alone: bool) -> None:
        """Unless it `is_alone`, another worker's job may end at any moment, so it looks again and again."""
        self._worker_id, self._look_again = worker_id, math.inf if is_alone else _LOOK_AGAIN
        self._rotations: dict[Lane, Rotation] = {}
        self._blocked_until: dict[Lane, float] = {}
        self._earliest_look: dict[Lane, float] = {}

    def blocked_until(self, lane: Lane) -> float:
        return self._blocked_until.get(lane, 0)

    def note_agenda(self, lanes: Collection[Lane]) -> None:
        self._rotations = {lane: each for lane, each in self._rotations.items() if lane in lanes}

    def unblock(self) -> None:
        self._blocked_until.clear()

    def may_have_opened(self, lane: Lane | None = None) -> None:
        """Look soon at a lane that has gained a job, or at all of them because a job has ended."""
        for each in self._blocked_until.keys() & {lane} if lane else tuple(self._blocked_until):
            self._blocked_until[each] = min(self._blocked_until[each], self._earliest_look[each])

    def claim(self, lane: Lane, task: Any, policy: Policy, most: int, free_slots: int) -> list[Claim] | None:
        """Claim those of the lane's jobs that its limits and turns allow.

        None if the lane keeps its turn: it is blocked, or must wait for a free slot.
        """
        wanted = grouping.of(task)
        if policy.limits(with_tenant=bool(wanted and wanted.has_tenants)) and most - free_slots < _QUICK:
            most = min(most, free_slots)
        if most < 1:
            return None
        demand = Demand(most, free_slots, wanted and self._rotations.setdefault(lane, Rotation(wanted)))
        began = time.monotonic()
        claims, more_at = ledger().flow.claim(lane, self._worker_id, demand, policy)
        now, took = clock.now(), time.monotonic() - began
        has_slots = policy.max_concurrency or policy.tenant_concurrency
        for claim in claims:
            claim.job.keeps_others_waiting = bool(has_slots or claim.job.labels.line)
        if more_at <= now:
            self._blocked_until.pop(lane, None)
            return claims
        self._blocked_until[lane] = min(more_at, now + max(self._look_again, took / _LOOKING_SHARE))
        self._earliest_look[lane] = now + (0 if claims else took / _MOST_LOOKING_SHARE - took)
        return claims or None
