"""The thread that claims jobs in batches, and keeps them until the pool has a free slot."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from celery_resilient import outages
from celery_resilient.core import clock
from celery_resilient.core.fleet import WorkerInfo
from celery_resilient.core.lanes import POLL, Agenda
from celery_resilient.core.records import Claim, Job
from celery_resilient.ledger import ledger
from celery_resilient.worker.ack_allowance import AckAllowance
from celery_resilient.worker.claimer import Abilities, Claimer, FleetView
from celery_resilient.worker.heartbeat import Heartbeat
from celery_resilient.worker.threads import Loop

_CLAIM_AHEAD = 0.05
"""It claims what the pool will start within this many seconds, at its present rate."""
_FURTHEST_AHEAD = 0.2
"""It looks further if claims are slow. Or a pool that waits for them would get ever smaller batches."""
_MOST_AHEAD = 256
_GIVE_BACK_AFTER = 0.25
_GATHER, _GATHER_FROM = 0.01, 8
"""Above 160 jobs a second, a worker that has caught up waits 10 ms to claim again, for larger batches."""
_BUSY_POLL, _SHORTEST_POLL, _LONGEST_POLL = 0.2, 0.02, 10.0
_POLL_SHARE = 0.1
"""The most of its time that it spends polling, which is slow while a long transaction holds back vacuum."""


class Capacity(Abilities, Protocol):
    def info(self, worker_id: str) -> WorkerInfo: ...

    def free_slots(self) -> int: ...


class Fetcher(Loop):
    """Polls the agenda, claims what the pool has room for, and gives back what does not start."""

    def __init__(self, worker_id: str, capacity: Capacity, heartbeat: Heartbeat) -> None:
        super().__init__()
        self.claimer = Claimer(worker_id, capacity, FleetView())
        self.tokens: set[str] = set()
        """The jobs that this worker holds, from their claim until their last write."""
        self.revision: int | None = None
        self.acks = AckAllowance()
        self.is_paused = True
        self.last_working_at = clock.now()
        """Its last round in which the worker was busy, or had nothing to do."""
        self.on_agenda: Callable[[Agenda], None] = lambda agenda: None
        self.on_round: Callable[[], None] = lambda: None
        self._worker_id, self._capacity, self._heartbeat = worker_id, capacity, heartbeat
        self._claimed: deque[tuple[float, Claim]] = deque()
        self._returned: deque[Job] = deque()
        self._expected: deque[tuple[str, str, float]] = deque()
        self._claims_took = deque([0.0], maxlen=2)
        self._wants_room = self._limit_freed = False
        self._earliest_claim = self._earliest_poll = self._next_poll = self._poll_took = 0.0
        self._ahead, self._taken, self._measured_at = 0, 0, 0.0

    @property
    def has_claims(self) -> bool:
        return bool(self._claimed)

    def take(self, suits: Callable[[str], bool] | None = None) -> Claim | None:
        """The next job, if there is one and its task's name `suits`. Any thread may call it."""
        claim = None
        if self._heartbeat.has_lease and not self.is_paused:
            with suppress(IndexError):
                first = self._claimed.popleft()
                if suits and not suits(first[1].job.labels.task_name):
                    self._claimed.appendleft(first)
                    return None
                claim = first[1]
                self._taken += 1
        if self._wants_room and len(self._claimed) <= self._ahead // 2:
            self._wants_room = False
            self.wake()
        return claim

    def expect(self, state: str, lane_id: str, due_at: float) -> None:
        """Note that a lane has gained a job. Any thread may call it."""
        self._expected.append((state, lane_id, due_at))
        if not (self._claimed and self._wants_room):  # Otherwise `take` wakes it before it claims again.
            self.wake()

    def note_freed(self) -> None:
        """Note that a job has given up a limited slot or its line's turn. Any thread may call it."""
        self._limit_freed = True
        self.wake()

    def poll_soon(self) -> None:
        self.claimer.needs_poll = True
        self.wake()

    def give_back(self, job: Job) -> None:
        """Return a job that was taken for a slot, but will not start here."""
        self._returned.append(job)
        self.wake()

    def round(self) -> float:
        self._heartbeat.register(self._capacity.info(self._worker_id))
        self._give_back_unstarted()
        while self._expected:
            self.acks.note_wake_up()
            self.claimer.expect(*self._expected.popleft())
        if self._limit_freed:
            self._limit_freed = False
            self.claimer.flow.may_have_opened()
        if time.monotonic() >= self._poll_at():
            self._poll()
        may_claim = self._heartbeat.has_lease and not self.is_paused
        if may_claim and time.monotonic() >= self._earliest_claim:
            self._claim()
        if not self._is_idle_beside_due_jobs():
            self.last_working_at = clock.now()
        self.on_round()
        return self._pause_after_round(may_claim)

    def _is_idle_beside_due_jobs(self) -> bool:
        """Whether it runs no job and has started none lately, with a slot free and work to do."""
        if self._taken or self._ahead or len(self.tokens) > len(self._claimed):
            return False
        has_work = self._claimed or self.claimer.needs_poll or self.has_due_jobs()
        return bool(has_work and self._capacity.free_slots())

    def _poll_at(self) -> float:
        return self._earliest_poll if self.claimer.needs_poll else self._next_poll

    def _poll(self) -> None:
        began = time.monotonic()
        agenda = self.claimer.poll()
        outages.database.over()
        self.revision, now = agenda.revision, clock.now()
        self.on_agenda(agenda)
        # Behind a backlog, a wake-up for another lane would come late.
        interval = _BUSY_POLL if self._taken or self._claimed else POLL
        timers = (
            due_at - now for duty, due_at in agenda.duties.items() if due_at > now and "prune" not in duty
        )
        # One slow poll says little, as when it had to connect first.
        took, self._poll_took = self._poll_took, time.monotonic() - began
        self._earliest_poll = began + min(
            max(min(took, self._poll_took) / _POLL_SHARE, _SHORTEST_POLL), _LONGEST_POLL
        )
        self._next_poll = max(began + min([interval, *timers]), self._earliest_poll)

    def _claim(self) -> None:
        """Claim for the free slots and a little ahead, and allow as many acks."""
        self._measure_rate()
        self._wants_room = True  # First, so that a slot that frees meanwhile wakes this thread.
        room = self._capacity.free_slots() + self._ahead - len(self._claimed)
        claimed = 0
        while room > claimed and len(self._claimed) <= self._ahead // 2 + claimed and self.has_due_jobs():
            began = time.monotonic()
            claims, now = self.claimer.claim(room - claimed, room - claimed - self._ahead), time.monotonic()
            self._claims_took.append(now - began)
            self.tokens.update(claim.job.token for claim in claims)
            self._claimed.extend((now, claim) for claim in claims)
            claimed += len(claims)
            if not claims:
                break
        is_idle = room > claimed and not self.has_due_jobs()
        self._wants_room = self._wants_room and not is_idle
        if is_idle and claimed and self._ahead >= _GATHER_FROM:
            self._earliest_claim = time.monotonic() + _GATHER
        if is_idle and not self.claimer.needs_poll:
            self.acks.grant_when_idle(room - claimed, claimed)
        else:
            self.acks.grant_for_claims(claimed)

    def has_due_jobs(self) -> bool:
        return self.claimer.next_due() <= clock.now()

    def _measure_rate(self) -> None:
        now = time.monotonic()
        if (elapsed := now - self._measured_at) >= _CLAIM_AHEAD:
            seconds = min(_CLAIM_AHEAD + 2 * min(self._claims_took), _FURTHEST_AHEAD)
            self._ahead = min(int(self._taken / elapsed * seconds), _MOST_AHEAD)
            self._taken, self._measured_at = 0, now

    def _give_back_unstarted(self) -> None:
        """Give back what has found no slot, so that no job waits here while another worker is idle."""
        too_old = math.inf if self.is_paused else time.monotonic() - _GIVE_BACK_AFTER
        with suppress(IndexError):
            if self._claimed[0][0] < too_old:
                while True:
                    self._returned.append(self._claimed.pop()[1].job)
        if jobs := list(self._returned):
            locked = ledger().jobs.unclaim(jobs)
            for job in [self._returned.popleft() for _ in jobs]:
                if job.token in locked:
                    self._returned.append(job)
                else:
                    self.tokens.discard(job.token)
            if len(locked) < len(jobs):
                self.claimer.needs_poll, self._ahead, self._taken = True, 0, 0
            ledger().flow.refund(jobs)

    def _pause_after_round(self, may_claim: bool) -> float:
        pause = self._poll_at() - time.monotonic()
        if not may_claim:
            return min(pause, _GIVE_BACK_AFTER)
        if (until_claim := self._earliest_claim - time.monotonic()) > 0:
            return min(pause, until_claim)
        if (until_due := self.claimer.next_due() - clock.now()) > 0:
            return min(pause, until_due, _CLAIM_AHEAD if self._claimed else math.inf)
        has_room = not self._claimed and self._capacity.free_slots() > 0
        return 0 if has_room else min(pause, _CLAIM_AHEAD)
