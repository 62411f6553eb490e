"""Holding jobs behind pauses and open breakers, and letting them go."""

from collections import defaultdict
from typing import Any

from django.db.models import QuerySet, signals
from django.dispatch import receiver

from celery_resilient.core import records
from celery_resilient.core.breaker import Admission
from celery_resilient.core.decision import Cause
from celery_resilient.core.lanes import Lane
from celery_resilient.core.records import AttemptRecord, Labels
from celery_resilient.core.states import State
from celery_resilient.policy import Policy
from django_celery_resilient import times
from django_celery_resilient.ledger import controls, transitions
from django_celery_resilient.ledger.circuits import failed, passed, release_held
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import BATCH, Session
from django_celery_resilient.models import Circuit, Job, Pause

__all__ = ["admit", "failed", "obstacle", "passed"]


def obstacle(labels: Labels, policy: Policy) -> Cause | None:
    known = controls.snapshot()
    if known.pauses and _pause_over(labels, policy):
        return Cause.PAUSE
    if (
        policy.breaker
        and known.open_circuits
        and Circuit.id_of(policy.name, labels.partition) in known.open_circuits
    ):
        return Cause.BREAKER
    return None


def admit(job: records.Job, policy: Policy, record: AttemptRecord, deadline: float | None) -> Admission:
    # The gate's row stays locked until the job is held, so no job is left behind a gate that has opened.
    with session() as db, db.atomic():
        gate = _shut_gate(db, job.id, job.labels, policy)
        if gate is None or (isinstance(gate, Circuit) and gate.probe == job.id):
            # An earlier call, whose answer was lost, may have held the job before the gate opened.
            if not db.rows(Job).filter(pk=job.id, token=job.token).exists():
                return Admission.FENCED
            return Admission.PROBE if gate else Admission.FREE
        held = transitions.hold(db, job, record._replace(cause=_cause_of(gate)), gate.gate, deadline)
        return Admission.HELD if held else Admission.FENCED


def may_hold(lane: Lane, policy: Policy) -> bool:
    """Whether a gate may stop some of the lane's jobs unclaimed. A worker must record a job's deadline."""
    known = controls.snapshot()
    if policy.deadline or not (known.pauses or known.open_circuits):
        return False
    paused = any(pause.covers(lane.policy, lane.task_name, pause.partition) for pause in known.pauses)
    return paused or (bool(policy.breaker) and policy.name in known.open_circuits.values())


def hold_due(db: Session, lane: Lane, policy: Policy, wanted: int) -> tuple[int, bool]:
    """Hold those of the lane's first due jobs that a gate would stop, sparing each a trip to a worker.

    Return how many jobs, up to `wanted`, are then free at the lane's head, and whether any were held.
    """
    due = db.rows(Job).filter(state=lane.state, lane=lane.id).order_by("due_at")
    due = due if lane.state is State.QUEUED else due.filter(due_at__lte=times.now())
    labels = Labels(lane.app, "", lane.task_name, lane.queue, lane.policy)
    first = list(due.values_list("partition", flat=True)[:wanted])
    if not any(obstacle(labels._replace(partition=partition), policy) for partition in set(first)):
        return len(first), False
    seen, held = hold_stopped(db, lane, policy, due)
    return min(seen - held, wanted), bool(held)


def hold_stopped(db: Session, lane: Lane, policy: Policy, jobs: QuerySet[Job]) -> tuple[int, int]:
    """Hold those of a batch of the lane's jobs that a gate would stop. Count the batch, and the held."""
    labels = Labels(lane.app, "", lane.task_name, lane.queue, lane.policy)
    with db.atomic():
        locked = db.unlocked(jobs).values_list("pk", "partition", "interruption", "state")
        batch = [job[:3] for job in locked[:BATCH] if job[3] == lane.state]
        by_partition, held = defaultdict(list), 0
        for pk, partition, interruption in batch:
            if not interruption:  # A worker must first decide on what cut its last attempt short.
                by_partition[labels._replace(partition=partition)].append(pk.hex)
        for alike, ids in by_partition.items():
            if obstacle(alike, policy) and (gate := _shut_gate(db, ids[0], alike, policy)):
                probe = gate.probe if isinstance(gate, Circuit) else ""
                stopped = db.rows(Job).filter(pk__in=[each for each in ids if each != probe])
                held += transitions.hold_unclaimed(stopped, gate.gate, _cause_of(gate))
    return len(batch), held


def end_pauses() -> None:
    """Release a batch from each pause that is over, and delete those that hold no more."""
    with session() as db, db.atomic():
        for pause in db.unlocked_rows(Pause).filter(until__lte=times.now()):
            if release_held(db.alias, pause.gate, BATCH) < BATCH:
                pause.delete(using=db.alias)


def release_overdue() -> None:
    """Send held jobs whose deadline has passed to a worker, which records their end."""
    with session() as db, db.atomic():
        overdue = db.unlocked_rows(Job).filter(state=State.HELD, due_at__lte=times.now())
        transitions.make_due(db.rows(Job).filter(pk__in=list(overdue.values_list("pk", flat=True)[:BATCH])))


@receiver(signals.pre_delete, sender=Pause)
@receiver(signals.pre_delete, sender=Circuit)
def _leave_none_behind(instance: Pause | Circuit, using: str, **_kwargs: Any) -> None:
    while release_held(using, instance.gate, BATCH):
        pass


def _pause_over(labels: Labels, policy: Policy) -> Pause | None:
    name = policy.name if labels.policy else ""
    covering = (
        pause
        for pause in controls.snapshot().pauses
        if pause.covers(name, labels.task_name, labels.partition)
    )
    return next((pause for pause in covering if pause.in_force), None)


def _cause_of(gate: Pause | Circuit) -> Cause:
    return Cause.BREAKER if isinstance(gate, Circuit) else Cause.PAUSE


def _shut_gate(db: Session, job_id: str, labels: Labels, policy: Policy) -> Pause | Circuit | None:
    return _shut_pause(db, labels, policy) or _shut_circuit(db, job_id, labels, policy)


def _shut_pause(db: Session, labels: Labels, policy: Policy) -> Pause | None:
    while seen := _pause_over(labels, policy):
        pause = db.rows(Pause).select_for_update().filter(pk=seen.pk).first()
        if pause and pause.in_force:
            return pause
        known = controls.snapshot()
        known.pauses = [other for other in known.pauses if other is not seen]
    return None


def _shut_circuit(db: Session, job_id: str, labels: Labels, policy: Policy) -> Circuit | None:
    if not policy.breaker:
        return None
    circuit_id = Circuit.id_of(policy.name, labels.partition)
    row = db.rows(Circuit).filter(pk=circuit_id)
    circuit = row.select_for_update().filter(state=Circuit.State.OPEN).first()
    if circuit is None:
        controls.snapshot().open_circuits.pop(circuit_id, None)
    elif circuit.due_at is None:
        # The cooldown ended with no job to probe with, so this one goes.
        circuit.probe = job_id
        row.update(probe=job_id, next_probe_at=times.now(), due_at=times.now())
    return circuit
