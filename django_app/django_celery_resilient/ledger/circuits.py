"""A breaker's life: closed, open with one probe at a time, recovering on a ramp, and closed again."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import transaction
from django.db.models import Q

from celery_resilient.core import breaker as rules
from celery_resilient.core import clock, records
from celery_resilient.core.durations import in_words
from celery_resilient.core.rates import Rate
from celery_resilient.core.states import EXECUTING, State
from celery_resilient.policy import Breaker, Policy
from celery_resilient.signals import Event, announce, breaker_changed
from django_celery_resilient import times
from django_celery_resilient.ledger import controls, successes, transitions, windows
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import Session
from django_celery_resilient.models import Circuit, Counter, Job

_PROBE_CHECK = 1.0
_LONGEST_PROBE = 600
_A_ROUND = 100


def failed(job: records.Job, policy: Policy) -> bool:
    breaker = policy.breaker or Breaker()
    with locked(policy.name, job.labels.partition) as (db, circuit):
        was_probe = circuit.probe == job.id
        if was_probe:
            _cool_down(circuit, breaker)
        elif circuit.state != Circuit.State.OPEN and _tips_over(db, circuit, job.id, breaker):
            _cool_down(circuit, breaker)
            why = f"{len(circuit.failures)} jobs failed; first probe in {in_words(circuit.cooldown)}"
            _change(db, circuit, Circuit.State.OPEN, why)
        if circuit.state == Circuit.State.OPEN:
            controls.snapshot().open_circuits[circuit.pk] = policy.name
    return was_probe


def passed(job: records.Job, policy: Policy) -> None:
    with locked(policy.name, job.labels.partition) as (db, circuit):
        if circuit.probe == job.id:
            recover(db, circuit, "the probe succeeded")


def recover(db: Session, circuit: Circuit, why: str) -> None:
    """Start releasing an open circuit's jobs."""
    circuit.probe, circuit.next_probe_at, circuit.failures, circuit.due_at = "", None, {}, times.now()
    _change(db, circuit, Circuit.State.RECOVERING, why)
    controls.snapshot().open_circuits.pop(circuit.pk, None)


def probe_and_ramp() -> None:
    """Send the probes that are due, and take the recovering circuits one step up their ramps."""
    with session() as db:
        due = db.rows(Circuit).filter(due_at__lte=times.now()).order_by("due_at")
        found = list(due.values_list("policy", "partition")[:_A_ROUND])
    for name, partition in found:
        with locked(name, partition) as (db, circuit):
            if circuit.due_at and circuit.due_at <= times.now():
                (_probe if circuit.state == Circuit.State.OPEN else _ramp)(db, circuit)


def release_held(using: str, gate: str, most: int) -> int:
    """Make due the jobs that a gate has held for longest. The caller is in a transaction."""
    jobs = Job.objects.using(using)
    longest = jobs.select_for_update().filter(gate=gate).order_by("updated_at").values_list("pk", flat=True)
    return transitions.make_due(jobs.filter(pk__in=list(longest[:most])))


@contextmanager
def locked(policy: str, partition: str) -> Iterator[tuple[Session, Circuit]]:
    """A circuit for the block to change. It is saved when the block ends."""
    with session() as db, db.atomic():
        circuit, _ = (
            db.rows(Circuit)
            .select_for_update()
            .get_or_create({"policy": policy, "partition": partition}, id=Circuit.id_of(policy, partition))
        )
        yield db, circuit
        circuit.save(using=db.alias)


def _tips_over(db: Session, circuit: Circuit, job_id: str, breaker: Breaker) -> bool:
    now = clock.now()
    recent = [
        (when, job) for job, when in (circuit.failures | {job_id: now}).items() if when > now - rules.MEMORY
    ]
    circuit.failures = {job: when for when, job in sorted(recent)[-rules.window(breaker) :]}
    if len(circuit.failures) < breaker.failures:
        return False
    return rules.should_open(
        breaker, circuit.failures.values(), successes.latest(db, circuit, rules.window(breaker))
    )


def _cool_down(circuit: Circuit, breaker: Breaker) -> None:
    circuit.cooldown = rules.next_cooldown(breaker, circuit.cooldown)
    circuit.last_probe, circuit.probe = circuit.probe, ""
    circuit.due_at = circuit.next_probe_at = times.now(circuit.cooldown)


def _probe(db: Session, circuit: Circuit) -> None:
    if not controls.effective_named(circuit.policy).breaker:
        recover(db, circuit, "its policy has no breaker any more")
        return
    circuit.due_at = times.now(_PROBE_CHECK)
    if circuit.probe and _is_still_probing(db, circuit):
        return
    held = db.rows(Job).select_for_update().filter(gate=circuit.gate).order_by("updated_at")
    # A job that fails for reasons of its own must not keep the breaker open, so others go first.
    oldest = sorted((pk.hex for pk in held.values_list("pk", flat=True)[:2]), key=circuit.last_probe.__eq__)
    if oldest:
        transitions.make_due(held.filter(pk=oldest[0]))
        circuit.probe, circuit.next_probe_at = oldest[0], times.now()
    else:
        circuit.probe, circuit.due_at = "", None


def _is_still_probing(db: Session, circuit: Circuit) -> bool:
    if circuit.next_probe_at and circuit.next_probe_at < times.now(-_LONGEST_PROBE):
        return False
    under_way = Q(state__in=EXECUTING) | Q(state=State.WAITING, due_at__lte=times.now())
    return db.rows(Job).filter(under_way, pk=circuit.probe).exists()


def _ramp(db: Session, circuit: Circuit) -> None:
    limit = controls.effective_named(circuit.policy).release_per_second
    pace = Rate.pace(rules.ramp(clock.now() - times.epoch(circuit.changed_at), limit))
    with windows.pacing(db, circuit.gate, pace) as window:
        if window.room and not release_held(db.alias, circuit.gate, window.room):
            circuit.due_at, circuit.cooldown = None, 0
            _change(db, circuit, Circuit.State.CLOSED, "all held jobs are released")
        else:
            window.add(clock.now(), window.room)
            circuit.due_at = times.moment(window.opens_at)


def _change(db: Session, circuit: Circuit, state: Circuit.State, why: str) -> None:
    circuit.state, circuit.changed_at, circuit.revision = state, times.now(), Counter.revise(db.alias)
    until = times.epoch(circuit.next_probe_at)
    event = Event(
        reason=state.value, why=why, policy=circuit.policy, partition=circuit.partition, until=until
    )
    transaction.on_commit(lambda: announce(breaker_changed, event), db.alias)
