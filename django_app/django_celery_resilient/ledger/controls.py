"""This process's copy of the policy overrides, pauses and open breakers."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from celery_resilient.core import clock
from celery_resilient.ledger import LedgerUnavailable
from celery_resilient.policy import Policy, PolicyError, resolve
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import Session
from django_celery_resilient.models import Circuit, Counter, Pause, RetryPolicy

logger = logging.getLogger("celery_resilient")

_FRESH_FOR = 1.0


@dataclass
class Snapshot:
    revision: int = -1
    overrides: dict[str, RetryPolicy] = field(default_factory=dict)
    pauses: list[Pause] = field(default_factory=list)
    open_circuits: dict[str, str] = field(default_factory=dict)
    """The policy of each, by its id."""
    applied: dict[int, tuple[Policy, Policy]] = field(default_factory=dict)
    """By the identity of the code's policy, which the tuple keeps alive."""
    asked_for: int | None = None
    checked_at: float = float("-inf")


_current = [Snapshot()]


def snapshot() -> Snapshot:
    return _current[0]


def reset() -> None:
    """Forget all that was read, as a test must when its database is rolled back."""
    _current[0] = Snapshot()


def refresh(revision: int | None = None) -> bool:
    known = snapshot()
    if revision is None and 0 <= clock.now() - known.checked_at < _FRESH_FOR:
        return False
    if revision is not None and revision in (known.revision, known.asked_for):
        known.checked_at = clock.now()
        return False
    with suppress(LedgerUnavailable), session() as db:
        latest = int(
            db.rows(Counter).filter(name=Counter.REVISION).values_list("value", flat=True).first() or 0
        )
        if latest != known.revision:
            known = _current[0] = _read(db, latest, known)
        known.asked_for, known.checked_at = revision, clock.now()
    return True


def effective(policy: Policy) -> Policy:
    known = snapshot()
    if (override := known.overrides.get(policy.name)) is None:
        return policy
    if id(policy) not in known.applied:
        known.applied[id(policy)] = policy, applied(override, policy)
    return known.applied[id(policy)][1]


def effective_named(name: str) -> Policy:
    """A policy known only by its name, whose code this process may not have."""
    override = snapshot().overrides.get(name)
    return applied(override, override.code_policy()) if override else resolve(name)


def declare(policies: Mapping[Policy, Collection[str]]) -> None:
    with session() as db:
        for policy, tasks in policies.items():
            row = db.rows(RetryPolicy).get_or_create(name=policy.name)[0]
            db.rows(RetryPolicy).filter(pk=row.pk).update(declared=asdict(policy), tasks=sorted(tasks))
        Counter.revise(db.alias)


def _read(db: Session, revision: int, known: Snapshot) -> Snapshot:
    circuits, opened = db.rows(Circuit), {}
    if 0 <= known.revision < revision:
        circuits, opened = circuits.filter(revision__gt=known.revision), dict(known.open_circuits)
    else:
        circuits = circuits.filter(state=Circuit.State.OPEN)
    for circuit_id, policy, state in circuits.values_list("pk", "policy", "state"):
        if state == Circuit.State.OPEN:
            opened[circuit_id] = policy
        else:
            opened.pop(circuit_id, None)
    overrides = {row.name: row for row in db.rows(RetryPolicy)}
    return Snapshot(revision, overrides, list(db.rows(Pause)), opened)


def applied(override: RetryPolicy, policy: Policy) -> Policy:
    """The policy with its override on top, or without one that no longer fits the code."""
    try:
        return override.applied_to(policy)
    except PolicyError as error:
        logger.error(
            "The admin's override of policy %r does not fit the code's and is not used: %s",
            policy.name,
            error,
        )
        return policy
