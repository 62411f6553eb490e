"""Choosing which jobs a worker takes next. This is the one place that applies priority and fairness."""

import itertools
import math
from collections.abc import Callable, Collection
from typing import Any, Protocol

from celery_resilient.core import clock
from celery_resilient.core.lanes import Agenda, Lane
from celery_resilient.core.records import Claim
from celery_resilient.core.states import State
from celery_resilient.execution import missing_keys
from celery_resilient.ledger import ledger
from celery_resilient.policy import Policy
from celery_resilient.worker import flow_claimer
from celery_resilient.worker.regrouper import Regrouper

_FLEET_FRESH_FOR = 2.0
_BUCKET_CHECK = 0.05


class Abilities(Protocol):
    """What a worker can run."""

    @property
    def app_name(self) -> str: ...

    def queues(self) -> Collection[str]: ...

    def has_task(self, name: str) -> bool: ...

    def task(self, name: str) -> Any:
        """The Celery task, or None."""

    def policy_of(self, task_name: str) -> Policy:
        """The policy that the task has in this worker's code."""

    def rank(self, lane: Lane) -> tuple[int, int]:
        """Lanes with a lower rank go first, as their messages would on the project's broker."""

    def allowance(self, task_name: str) -> float:
        """How many more jobs of the task Celery's own `rate_limit` lets this worker start soon."""


class Claimer:
    """Knows, for each lane that this worker may claim from, when it has or will have due jobs."""

    def __init__(
        self, worker_id: str, abilities: Abilities, fleet: "FleetView", *, is_alone: bool = False
    ) -> None:
        self._worker_id, self._abilities = worker_id, abilities
        self._due: dict[Lane, float] = {}
        self._known: dict[tuple[str, str], Lane] = {}
        self._turns = itertools.count(1)
        self._last_turn: dict[tuple[str, str, State], int] = {}
        self._not_before: dict[Lane, float] = {}
        self._fleet = fleet
        self.flow = flow_claimer.FlowClaimer(worker_id, is_alone=is_alone)
        self._lane_turns: dict[Lane, int] = {}
        self._grouped_policies: set[str] = set()
        """Their tasks take turns, so that a tenant's backlog in one task delays no tenant in another."""
        self._regrouper = Regrouper(abilities.task)
        self.needs_poll = False
        """It has lost track of when a lane is next due."""
        self.for_the_broker: list[Lane] = []
        """The lanes whose due jobs only the broker can deliver, as of the last poll."""

    def poll(self) -> Agenda:
        """Read the agenda, and catch up with the controls."""
        agenda, now = ledger().maintenance.agenda(), clock.now()
        ledger().controls.refresh(agenda.revision)
        self.needs_poll, self._due, self._not_before, self.for_the_broker = False, {}, {}, []
        self._regrouper.note(
            [lane for lane in agenda.lanes if self._regrouper.concerns(lane) and self._is_of_this_app(lane)]
        )
        self.flow.note_agenda(agenda.lanes)
        for lane, due_at in agenda.lanes.items():
            self._known[lane.state, lane.id] = lane
            if self._regrouper.must_wait(lane):
                continue
            if self._may_claim(lane):
                self._due[lane] = due_at
            elif (lane.state is State.QUEUED or due_at <= now) and self._is_for_the_broker(lane):
                self.for_the_broker.append(lane)
        self._due |= dict.fromkeys(self._regrouper.stale, 0)
        return agenda

    def expect(self, state: str, lane_id: str, due_at: float) -> None:
        """Note that a lane has gained a job, as a wake-up says."""
        lane = self._known.get((state, lane_id))
        # Only a poll shows whether jobs that have yet to get their lines came first.
        if lane is None or (lane not in self._due and self._regrouper.concerns(lane, only_ordered=True)):
            self.needs_poll = True
        elif lane in self._due or self._may_claim(lane):
            self.flow.may_have_opened(lane)
            self._due[lane] = min(due_at, self._due.get(lane, math.inf))

    def next_due(self) -> float:
        """The earliest time at which some lane may give a job."""
        return min(map(self._ready_at, tuple(self._due)), default=math.inf)

    def claim(self, most: int, free_slots: int | None = None) -> list[Claim]:
        """Claim from the lane whose turn it is. That may give nothing although other lanes have due jobs.

        The jobs beyond `free_slots` are claimed ahead.
        """
        now = clock.now()
        due = [lane for lane in self._due if self._ready_at(lane) <= now]
        if not due:
            return []
        lane = min(due, key=self._claim_order)
        if self._regrouper.is_stale(lane):
            self._regroup(lane)
            return []
        if (most := int(min(most, self._abilities.allowance(lane.task_name)))) < 1:
            self._not_before[lane] = now + _BUCKET_CHECK
            return []
        task, policy = self._abilities.task(lane.task_name), self._abilities.policy_of(lane.task_name)
        if getattr(task, "follows_policy", False):
            policy = ledger().controls.effective(policy)
        if flow_claimer.applies(lane, task, policy):
            free_slots = most if free_slots is None else free_slots
            return self._note_flow(lane, policy, self.flow.claim(lane, task, policy, most, free_slots))
        claims, due_at = ledger().queue.claim(lane, self._worker_id, most, self._due[lane], policy)
        self._note_turn(lane)
        if due_at < math.inf:
            self._due[lane] = due_at
        else:
            del self._due[lane]
        return missing_keys.without_unreadable(claims)

    def _note_flow(self, lane: Lane, policy: Policy, claims: list[Claim] | None) -> list[Claim]:
        if lane.grouping:
            self._grouped_policies.add(policy.name)
        if claims is not None:
            self._note_turn(lane)
        if claims and not lane.grouping:
            self._due[lane] = claims[-1].due_at
        return missing_keys.without_unreadable(claims or [])

    def _regroup(self, lane: Lane) -> None:
        self._note_turn(lane)
        if not self._regrouper.regroup(lane):
            del self._due[lane]
            self.needs_poll = True

    def _note_turn(self, lane: Lane) -> None:
        self._last_turn[self._turn_taker(lane)] = self._lane_turns[lane] = next(self._turns)

    def _ready_at(self, lane: Lane) -> float:
        due_at = 0 if lane.state is State.QUEUED else self._due.get(lane, math.inf)
        return max(due_at, self._not_before.get(lane, 0), self.flow.blocked_until(lane))

    def _claim_order(self, lane: Lane) -> tuple[tuple[int, int], int, int, float]:
        """Priority first. Then policies take turns, then a grouped policy's tasks, then the oldest goes."""
        taker = self._turn_taker(lane)
        own_turn = self._lane_turns.get(lane, 0) if taker[1] in self._grouped_policies else 0
        return self._abilities.rank(lane), self._last_turn.get(taker, 0), own_turn, self._due[lane]

    def _turn_taker(self, lane: Lane) -> tuple[str, str, State]:
        """What the lane shares its turn with: its queue, policy and state.

        A policy's new jobs and its waiting ones take turns too, so a large replay delays no new job.
        """
        return lane.queue, self._abilities.policy_of(lane.task_name).name, lane.state

    def _may_claim(self, lane: Lane) -> bool:
        """Whether this worker is one that should take the lane's jobs."""
        own = self._abilities
        if not missing_keys.can_read(lane):
            return False
        if lane.via_broker or lane.queue not in own.queues():
            return False
        if lane.app != own.app_name:
            # A sender's app may have no worker on this queue, or none at all, as with Celery's default app.
            return own.has_task(lane.task_name) and not self._fleet.serves(lane.app, lane.queue)
        # A task that no live worker has is claimed too, and becomes a dead letter.
        return own.has_task(lane.task_name) or lane.task_name not in self._fleet.live_tasks(
            lane.app, lane.queue
        )

    def _is_for_the_broker(self, lane: Lane) -> bool:
        """Whether this worker should publish the lane's due jobs, because no worker can claim them."""
        if lane.state is State.UNNOTIFIED or not (self._is_of_this_app(lane) and missing_keys.can_read(lane)):
            return False
        if lane.via_broker:
            return True
        # A `TrackedTask` changes nothing, so its queue may be one that only plain Celery workers serve.
        is_elsewhere = not lane.policy and lane.queue not in self._abilities.queues()
        return is_elsewhere and not self._fleet.serves("", lane.queue)

    def _is_of_this_app(self, lane: Lane) -> bool:
        """Whether this worker's broker serves the lane: it is its app's, or that app has no workers."""
        if lane.app == self._abilities.app_name:
            return True
        return self._abilities.has_task(lane.task_name) and not self._fleet.serves(lane.app, "")


class FleetView:
    """What other workers serve, read only when it matters and then kept for a moment."""

    def __init__(self) -> None:
        self._answers: dict[object, tuple[float, set[Any]]] = {}

    def serves(self, app: str, queue: str) -> bool:
        """Whether a worker with this package has ever served the app's queue.

        An empty name stands for any.
        """
        served = self._cached(None, ledger().fleet.served_queues)
        return any(app in ("", each) and queue in ("", name) for each, name in served)

    def live_tasks(self, app: str, queue: str) -> set[str]:
        return self._cached((app, queue), lambda: ledger().fleet.live_tasks(app, queue))

    def _cached(self, question: object, ask: Callable[[], set[Any]]) -> set[Any]:
        read_at, answer = self._answers.get(question, (-math.inf, set()))
        if clock.now() > read_at + _FLEET_FRESH_FOR:
            self._answers[question] = clock.now(), (answer := ask())
        return answer
