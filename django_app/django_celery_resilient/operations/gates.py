"""Pausing and resuming jobs, and resetting breakers."""

from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import NamedTuple

from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.utils.translation import gettext as _

from celery_resilient.core import clock
from celery_resilient.core.states import UNFINISHED, State
from celery_resilient.core.text import hidden, label
from celery_resilient.policy import declared
from celery_resilient.registry import tracked_tasks
from django_celery_resilient import times
from django_celery_resilient.ledger import circuits, connection
from django_celery_resilient.models import Action, Circuit, Job, Pause
from django_celery_resilient.operations import audit, bulk
from django_celery_resilient.queries import deadlines, overview, partitions
from django_celery_resilient.registry import loaded_app

_PARTITIONS_TO_COMPARE = 1000


class UnknownName(NamedTuple):
    """A part of a pause's scope that matches nothing, with the names that would."""

    part: str
    name: str
    known: set[str]


def pause(
    *,
    policy: str = "",
    task_name: str = "",
    partition: str = "",
    note: str = "",
    until: datetime | None = None,
    actor: str = "",
) -> Pause:
    """Hold the jobs that match all that is given, or every job if nothing is. Raises `ValidationError`."""
    if until is not None and times.epoch(until) <= clock.now():
        raise ValidationError({"until": _("The end of a pause must be in the future.")})
    row = Pause(
        policy=label(policy.strip()),
        task_name=label(task_name.strip()),
        partition=stored_partition(partition),
        note=audit.as_note(note),
        until=times.moment(times.epoch(until)),
        actor=label(actor),
    )
    row.clean_fields()
    with bulk.writing(using := connection.write_alias()):
        row.save(using=using)
        audit.record(using, Action.Verb.PAUSE, row, actor, note, until=until and until.isoformat())
    return row


def stored_partition(partition: str) -> str:
    """The label of a partition: its digest, if it is one that is made from a secret."""
    typed, policies = label(partition.strip()), ["", *overview.names()[0]]
    breakers = overview.circuits().filter(policy__in=policies, partition=hidden(typed))
    return hidden(typed) if typed and (breakers.exists() or partitions.has_jobs(hidden(typed))) else typed


def unknown_name(policy: str = "", task_name: str = "", partition: str = "") -> UnknownName | None:
    """The first part of a pause's scope that no code, job or breaker has, so that it would hold nothing."""
    tasks = tracked_tasks(loaded_app())
    seen_policies, seen_tasks = overview.names()
    policies = {*seen_policies, *declared(), *(task.code_policy.name for task in tasks.values())}
    if policy and policy not in policies:
        return UnknownName("policy", policy, policies)
    if task_name and task_name not in (known := {*seen_tasks, *tasks}):
        return UnknownName("tracked task", task_name, known)
    if not partition or stored_partition(partition) == hidden(partition):
        return None
    scope = {"policy__in": [policy] if policy else ["", *policies]}
    circuits = overview.circuits().filter(**scope).order_by()
    jobs = Job.objects.using(connection.write_alias()).filter(state__in=list(State), **scope)
    known = set()
    for rows in (circuits, jobs.filter(task_name=task_name) if task_name else jobs):
        # The names are compared here, as a worker compares them: MySQL would ignore their case.
        for some in (rows.filter(partition=partition), rows.exclude(partition="")):
            known.update(some.values_list("partition", flat=True)[:_PARTITIONS_TO_COMPARE])
            if partition in known:
                return None
    return UnknownName("partition", partition, known)


def endangered_by(row: Pause) -> int:
    """How many of the jobs that a pause covers would expire or pass their deadline before it ends."""
    scope = {name: value for name in ("policy", "task_name", "partition") if (value := getattr(row, name))}
    covered = Job.objects.using(connection.write_alias()).filter(state__in=UNFINISHED, **scope)
    return covered.filter(deadlines.ending_by(row.until)).count()


def resume(pauses: QuerySet[Pause], *, actor: str = "") -> int:
    """End the pauses, and count them. The workers then release their jobs."""
    return bulk.apply(pauses, partial(_resume, actor=actor))


def reset(breakers: QuerySet[Circuit], *, actor: str = "") -> int:
    """Let the open breakers release their jobs, on the usual ramp, and count them."""
    return bulk.apply(bulk.narrowed(breakers, state=Circuit.State.OPEN), partial(_reset, actor=actor))


def _resume(using: str, pause_ids: Sequence[int], *, actor: str) -> int:
    pauses = list(overview.pauses().using(using).select_for_update().filter(pk__in=pause_ids))
    for row in pauses:
        row.until = times.now()
        row.save(using=using)
        audit.record(using, Action.Verb.RESUME, row, actor)
    return len(pauses)


def _reset(using: str, circuit_ids: Sequence[str], *, actor: str) -> int:
    # All are locked before the revision is, which is the order in which a worker takes the two.
    rows = Circuit.objects.using(using).filter(pk__in=circuit_ids, state=Circuit.State.OPEN)
    opened = list(rows.select_for_update().order_by("pk").values_list("policy", "partition"))
    for policy, partition in opened:
        with connection.joined(), circuits.locked(policy, partition) as (db, circuit):
            circuits.recover(db, circuit, f"reset by {actor}" if actor else "reset from code")
            audit.record(using, Action.Verb.RESET, circuit, actor)
    return len(opened)
