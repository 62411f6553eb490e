"""Which jobs go next in a lane that has tenants or lines.

Tenants take turns, and so do a tenant's lines. One look reads a bounded number of them, and writes nothing.
"""

import math
from itertools import zip_longest
from typing import NamedTuple

from celery_resilient.core.grouping import NO_TENANT
from celery_resilient.core.lanes import Lane, Rotation
from celery_resilient.policy import Policy
from django_celery_resilient.ledger import lines
from django_celery_resilient.ledger.groups import Groups
from django_celery_resilient.ledger.limits import Limiter
from django_celery_resilient.ledger.session import Session

_SPARE, _WIDEST = 4, 400


class _Candidate(NamedTuple):
    job_id: str
    tenant: str
    line: str = ""


class Look:
    """One look at a lane, from where the worker's last one ended."""

    def __init__(self, db: Session, lane: Lane, policy: Policy, limiter: Limiter, rotation: Rotation) -> None:
        self._db, self._lane, self._policy, self._limiter = db, lane, policy, limiter
        self._rotation, self._groups = rotation, Groups(db, lane)
        self._seen: set[tuple[str, str]] = set()
        self._saw_all = True

    def choose(self, most: int) -> list[str]:
        """The ids of up to `most` jobs that may start."""
        rotation, limiter = self._rotation, self._limiter
        # The more that it has found blocked, the further it looks.
        width = max(most, min(most + _SPARE + len(rotation.blocked), _WIDEST))
        tenants = (
            self._groups.tenants(rotation.tenant, width) if rotation.grouping.has_tenants else [NO_TENANT]
        )
        self._saw_all = len(tenants) < width
        self._seen.update((tenant, "") for tenant in tenants)
        limiter.load_tenants(tenants)
        rotation.tenant = tenants[-1] if tenants else ""
        if not (free := [tenant for tenant in tenants if limiter.room_for(tenant)]):
            return []
        share = math.ceil(most / len(free))
        if rotation.grouping.is_ordered:
            offers = self._first_in_line(free, max(share, width // len(free)) + 1)
        else:
            oldest = self._groups.oldest(free[:most], share)
            offers = {tenant: [_Candidate(pk, tenant) for pk in ids] for tenant, ids in oldest.items()}
        allowed = (offered[: int(min(limiter.room_for(tenant), most))] for tenant, offered in offers.items())
        chosen = [each for turn in zip_longest(*allowed) for each in turn if each][:most]
        for each in chosen:
            rotation.tenant = each.tenant
            if each.line and each.tenant in rotation.lines:
                rotation.lines[each.tenant] = each.line
        return [each.job_id for each in chosen]

    def goes_on(self, *, claimed: bool) -> bool:
        """Whether another look may find more. It cannot once every tenant and line was found blocked."""
        blocked = self._rotation.blocked
        is_unexplored = not (claimed or self._saw_all or self._seen <= blocked)
        if is_unexplored:
            blocked |= self._seen
        else:
            blocked.clear()
        return claimed or is_unexplored

    def _first_in_line(self, tenants: list[str], width: int) -> dict[str, list[_Candidate]]:
        cursors = self._rotation.lines
        found = self._groups.lines({tenant: cursors.get(tenant, "") for tenant in tenants}, width)
        firsts = lines.firsts(self._db, [line for some in found.values() for line in some], self._policy)
        offers = {}
        for tenant, some in found.items():
            self._seen.update((tenant, line) for line in some)
            self._saw_all &= len(some) < width
            offers[tenant] = [
                _Candidate(firsts[line].id, tenant, line)
                for line in some
                if self._is_here(firsts.get(line), tenant)
            ]
            if len(some) < 2:
                cursors.pop(tenant, None)
            elif offers[tenant]:
                cursors.setdefault(tenant, "")
            else:
                cursors[tenant] = some[-1]
        return offers

    def _is_here(self, first: lines.First | None, tenant: str) -> bool:
        """Whether a line's first job is due in this lane, for this tenant.

        A line may run through several lanes and tenants.
        """
        if first is None or (first.state, first.lane, first.tenant_key) != (
            self._lane.state,
            self._lane.id,
            tenant,
        ):
            return False
        return first.due_at is not None and first.due_at <= self._groups.until
