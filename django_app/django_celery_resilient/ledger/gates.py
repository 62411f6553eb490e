"""Holding jobs behind pauses and open breakers, and letting them go."""

from collections import defaultdict
from typing import Any

from django.db.models import F, QuerySet, signals
from django.dispatch import receiver

from celery_resilient.core import records
from celery_resilient.core.decision import Cause
from celery_resilient.core.records import Admission, AttemptRecord, Labels, State
from celery_resilient.policy import DEFAULTS, Policy
from django_celery_resilient import times
from django_celery_resilient.ledger import controls, jobs
from django_celery_resilient.ledger.circuits import failed, passed
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.lanes import BATCH, make_due, release_held
from django_celery_resilient.ledger.session import Session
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


def admit(job: records.Job, policy: Policy, entry: AttemptRecord, deadline: float | None) -> Admission:
    # The gate's row stays locked until the job is held, so no job is left behind a gate that has opened.
    with session() as db, db.atomic():
        gate = _shut_gate(db, job.id, job.labels, policy)
        if gate is None:
            return Admission.FREE
        if isinstance(gate, Circuit) and gate.probe == job.id:
            return Admission.PROBE
        entry = entry._replace(cause=_cause_of(gate))
        held = jobs.let_go(
            db, job, entry, {"state": State.HELD, "gate": gate.gate, "due_at": db.time(deadline)}
        )
        return Admission.HELD if held else Admission.FENCED


def hold_due(db: Session, due: QuerySet[Job]) -> QuerySet[Job]:
    """Hold a batch of one lane's due jobs that a gate would stop, sparing each a trip to a worker.

    Return those that may go out. A job with a deadline, or with something to record or tell, always may.
    """
    known = controls.snapshot()
    if not (known.pauses or known.open_circuits):
        return due
    columns = ("pk", "policy", "task_name", "partition", "ending", "interruption")
    batch, alike = list(due.values_list(*columns)[:BATCH]), defaultdict(list)
    for pk, name, task_name, partition, *unsettled in batch:
        if not any(unsettled):
            alike[Labels("", "", task_name, "", name, partition)].append(pk.hex)
    for labels, ids in alike.items():
        policy = controls.effective_named(labels.policy) if labels.policy else DEFAULTS
        if (
            not policy.deadline
            and obstacle(labels, policy)
            and (gate := _shut_gate(db, ids[0], labels, policy))
        ):
            probe = gate.probe if isinstance(gate, Circuit) else ""
            db.rows(Job).filter(pk__in=[each for each in ids if each != probe]).update(
                state=State.HELD,
                gate=gate.gate,
                waiting_for=_cause_of(gate),
                generation=F("generation") + 1,
                lane=None,
                due_at=None,
                updated_at=times.now(),
            )
    return due.filter(pk__in=[pk for pk, *_ in batch])


def end_pauses() -> None:
    """Release a batch from each pause that is over, and delete those that hold no more."""
    with session() as db, db.atomic():
        for pause in db.free_rows(Pause).filter(until__lte=times.now()):
            if release_held(db.alias, pause.gate, BATCH) < BATCH:
                pause.delete(using=db.alias)


def release_overdue() -> None:
    """Send held jobs whose deadline has passed to a worker, which records their end."""
    with session() as db, db.atomic():
        make_due(db.free_rows(Job).filter(state=State.HELD, due_at__lte=times.now())[:BATCH])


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
        controls.snapshot().open_circuits.discard(circuit_id)
    elif circuit.due_at is None:
        # The cooldown ended with no job to probe with, so this one goes.
        circuit.probe = job_id
        row.update(probe=job_id, next_probe_at=times.now(), due_at=times.now())
    return circuit
