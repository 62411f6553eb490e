"""Giving tenants and lines to jobs that lack them.

Such jobs were stored by a worker without their task, or before a deploy added or changed an option. They
are in lanes of their own, so a worker finds them on its agenda.
"""

from collections.abc import Callable, Sequence
from typing import Any

from celery_resilient.core import grouping
from celery_resilient.core.encryption import MissingKey
from celery_resilient.core.lanes import Lane
from celery_resilient.core.records import Claim, Labels
from celery_resilient.core.states import State
from celery_resilient.execution import describe, missing_keys
from celery_resilient.ledger import ledger

_BATCH = 100


class Regrouper:
    def __init__(self, task_named: Callable[[str], Any]) -> None:
        self._task_named = task_named
        self.stale: list[Lane] = []
        """The lanes to relabel, whichever worker serves their queues."""
        self._unordered_policies: set[str] = set()
        self._held_done: set[str] = set()

    def concerns(self, lane: Lane, *, only_ordered: bool = False) -> bool:
        """Whether the lane's jobs need tenants or lines, by this worker's code."""
        wanted = grouping.of(self._task_named(lane.task_name))
        if (
            wanted is None
            or lane.via_broker
            or lane.state is State.UNNOTIFIED
            or not missing_keys.can_read(lane)
        ):
            return False
        return wanted.is_ordered or not only_ordered

    def is_stale(self, lane: Lane) -> bool:
        if lane.state is State.HELD:
            return True
        wanted = grouping.of(self._task_named(lane.task_name))
        return wanted is not None and lane.grouping != wanted.id and self.concerns(lane)

    def note(self, lanes: Sequence[Lane]) -> None:
        """Take in the lanes that concern it. Held jobs are in none, so it looks for them once a task."""
        ordered = {lane.task_name: lane for lane in lanes if self.concerns(lane, only_ordered=True)}
        held = [
            lane._replace(state=State.HELD) for name, lane in ordered.items() if name not in self._held_done
        ]
        self.stale = [*filter(self.is_stale, lanes), *held]
        self._unordered_policies = {self._policy(lane) for lane in self.stale if lane.task_name in ordered}

    def must_wait(self, lane: Lane) -> bool:
        """Whether the lane must wait until its policy's older jobs have got their lines.

        No ordered job of a policy may start while older ones may be missing from its line.
        """
        if not (self._unordered_policies and self.concerns(lane, only_ordered=True)):
            return False
        return self._policy(lane) in self._unordered_policies

    def regroup(self, lane: Lane) -> bool:
        """Relabel a batch of a stale lane's jobs, and say whether there were any."""
        task = self._task_named(lane.task_name)
        wanted = grouping.of(task)
        assert wanted
        found = ledger().flow.stale(lane, wanted.id, _BATCH)
        labels = {
            each.job.id: new for each in found if (new := _labels(each, task, wanted)) != each.job.labels
        }
        if lane.state is State.HELD and not labels:
            self._held_done.add(lane.task_name)
        return bool(labels and ledger().flow.regroup(lane.state, labels))

    def _policy(self, lane: Lane) -> str:
        return str(self._task_named(lane.task_name).code_policy.name)


def _labels(stored: Claim, task: Any, wanted: grouping.Grouping) -> Labels:
    old = stored.job.labels
    try:
        message = stored.message()
        new = describe.job_of(task.app, stored.job.id, message, task, describe.call_of(message)).labels
    except MissingKey as missing:
        return missing_keys.needing(old, missing.key_id)
    except Exception:
        # With no arguments to show, it is labelled again when it is claimed, and that makes its letter.
        line = grouping.line_id("", None, stored.job.id) if wanted.is_ordered else None
        return old._replace(
            arguments="", grouping=wanted.id, tenant="" if wanted.has_tenants else None, line=line
        )
    # Whatever else it lacks, it gets when it runs.
    return old._replace(
        policy=new.policy, partition=new.partition, grouping=new.grouping, tenant=new.tenant, line=new.line
    )
