"""The ledger against its model, which is the table of transitions in `celery_resilient.core.states`."""

import copy
import itertools
import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
from django.db import IntegrityError, transaction

from celery_resilient.core import clock, states
from celery_resilient.core.decision import Cause, Reason
from celery_resilient.core.records import Child, Death, Finished, NewJob, Outcome
from celery_resilient.core.states import COLUMNS, STATE_COLUMNS, TRANSITIONS, State
from django_celery_resilient import times
from django_celery_resilient.ledger import connection, transitions
from django_celery_resilient.ledger.session import Statement
from django_celery_resilient.models import Attempt, DeadLetter, Job, PendingRevocation
from tests.ledger.support import CRASH, MESSAGE, draft, entry, lane_of, row

ALLOWED = {(each.name, source, each.target) for each in TRANSITIONS for source in each.sources}


class Call(NamedTuple):
    """One way to call a transition. `targets` are the rows of the table that it may take."""

    name: str
    perform: Callable
    targets: tuple[State, ...] = ()
    needs_token: bool = True
    sources: tuple[State, ...] = tuple(State)
    """Where a transition has two functions, the states for which this one is meant."""

    def targets_from(self, state):
        rows = {target for name, source, target in ALLOWED if (name, source) == (self.name, state)}
        return rows & set(self.targets or State) if state in self.sources else set()


def in_session(perform):
    def call(job):
        with connection.session() as db, db.atomic():
            return perform(db, job)

    return call


def on_rows(name, perform, **more):
    locked = in_session(lambda db, job: perform(db.rows(Job).select_for_update().filter(pk=job.id)))
    return Call(name, locked, needs_token=False, **more)


def claim(state, db, job):
    transitions.claim(db, lane_of(job, state), "w1", 1, Statement('"id" = %s', [job.id]))


def release(db, job):
    transitions.release(db, db.rows(Job).filter(pk=job.id))


def finish(state, job):
    transitions.finish([Finished.of(job, state, 60, has_steps=True)])


def start_unlocked(job):
    assert transitions.start_unlocked([job]), "no row is locked, so nothing is left to record"


def record_death(job):
    transitions.record_outcome(job, Outcome(State.DEAD, b"{}"), entry(), Death(Reason.PERMANENT))


CALLS = [
    *(
        Call("claim", in_session(partial(claim, state)), needs_token=False, sources=(state,))
        for state in states.CLAIMABLE
    ),
    Call("unclaim", lambda job: transitions.unclaim([job])),
    Call("start", transitions.start),
    Call("start", start_unlocked),
    Call("record_attempt", lambda job: transitions.record_attempt(job, entry())),
    Call("reschedule", lambda job: transitions.reschedule(job, entry(after=5))),
    Call(
        "hold",
        in_session(lambda db, job: transitions.hold(db, job, entry(cause=Cause.PAUSE), "pause:1", None)),
        sources=states.EXECUTING,
    ),
    on_rows("hold", lambda jobs: transitions.hold_unclaimed(jobs, "pause:1", Cause.PAUSE)),
    Call("release", in_session(release), needs_token=False),
    on_rows("make_due", transitions.make_due),
    on_rows("debounce", lambda jobs: transitions.debounce(jobs, times.now(5), {})),
    Call("record_outcome", lambda job: transitions.record_outcome(job, Outcome(State.SUCCEEDED, b"1"))),
    Call("record_outcome", record_death),
    *(
        Call("finish", partial(finish, each.target), (each.target,))
        for each in TRANSITIONS
        if each.name == "finish"
    ),
    Call("rescue", lambda job: transitions.rescue(job.id, job.token, CRASH)),
    on_rows("cancel", transitions.cancel),
    on_rows("replay", lambda jobs: transitions.replay(jobs, times.now())),
    on_rows("discard", transitions.discard),
]


def values_of(columns):
    some = {"due_at": times.now(), "waiting_for": "eta", "gate": "pause:1", "outcome": "dead"}
    return {name: some.get(name, "w1") if name in columns else None for name in STATE_COLUMNS}


def job_in(state, *, with_optional=False, replays=0):
    job, columns = draft(), COLUMNS[state]
    transitions.insert([NewJob(job, MESSAGE.pack(), State.QUEUED, clock.now())])
    filled = columns.required + columns.optional * with_optional
    Job.objects.filter(pk=job.id).update(state=state, replays=replays, **values_of(filled))
    return job


def as_its_holder_knows(job):
    stored, job = row(job), copy.copy(job)
    job.token, job.inline = stored.token or "gone", stored.state == State.INLINE
    job.outcome = stored.outcome and Outcome(State(stored.outcome))
    job.recorded_attempts, job.replays = stored.recorded_attempts, stored.replays
    return job


def all_of(job):
    """All that the ledger has of the job."""
    owned = [
        list(each.objects.filter(job_id=job.id).values()) for each in (Attempt, DeadLetter, PendingRevocation)
    ]
    return [Job.objects.values().get(pk=job.id), *owned]


def check(call, job):
    """Make the call with a stale token, then as the holder, then again. Return the move that it made."""
    holder, before = as_its_holder_knows(job), all_of(job)
    source = State(before[0]["state"])
    case = f"{call.name} from {source}"
    if call.needs_token:
        stale = copy.copy(holder)
        stale.token = "stale"
        assert not call.perform(stale), case
        assert all_of(job) == before, f"{case} with a stale token"
    answer = call.perform(copy.copy(holder))
    after = all_of(job)
    if not (targets := call.targets_from(source)):
        assert after == before, case
        return None
    assert after[0]["state"] in targets, case
    again = call.perform(copy.copy(holder))  # As if the first answer had been lost.
    assert all_of(job) == after, f"{case}, repeated"
    if call.needs_token and call.name != "rescue":
        assert again == answer, f"{case}, repeated"
    return call.name, source, State(after[0]["state"])


def test_every_transition_from_every_state_does_what_the_table_says_or_nothing():
    made = set()
    for state, is_full in itertools.product(State, (False, True)):
        job = None
        for call in CALLS:
            job = job or job_in(state, with_optional=is_full, replays=int(is_full))
            if move := check(call, job):
                made.add(move)
                job = None
    assert made == ALLOWED


@pytest.mark.parametrize("seed", range(2))
def test_jobs_follow_the_table_through_random_transitions(seed, time):
    dice, jobs = random.Random(seed), []
    for _ in range(60):
        time.now += dice.choice((0, 1, 10))
        jobs = [job for job in jobs if row(job).state not in states.CLOSED]
        jobs += [
            job_in(dice.choice((State.QUEUED, State.WAITING, State.INLINE))) for _ in range(3 - len(jobs))
        ]
        job, *others = dice.sample(jobs, len(jobs))
        untouched = list(map(all_of, others))
        possible = [call for call in CALLS if call.targets_from(row(job).state)]
        check(dice.choice(possible if dice.random() < 0.8 else CALLS), job)
        assert list(map(all_of, others)) == untouched
        history = Attempt.objects.filter(job_id=job.id).values_list("sequence", flat=True)
        assert list(history) == list(range(1, row(job).recorded_attempts + 1))


@pytest.mark.parametrize("state", [each.target for each in TRANSITIONS if each.name == "insert"])
def test_an_insert_that_is_repeated_leaves_the_stored_job_alone(state, time):
    job = draft()
    job.token = "token"
    child = Child(draft().id, draft().id, 0, keeps_result=True) if state is State.HELD else None
    transitions.insert([NewJob(job, MESSAGE.pack(), state, time.now, child)])
    stored = all_of(job)
    time.now += 1
    transitions.insert([NewJob(job, b"other", State.QUEUED, time.now)])
    assert (stored[0]["state"], all_of(job)) == (state, stored)


def test_the_database_takes_exactly_the_combinations_of_columns_that_the_table_has():
    rows = Job.objects.filter(pk=job_in(State.QUEUED).id)
    sizes = range(len(STATE_COLUMNS) + 1)
    combinations = [set(each) for size in sizes for each in itertools.combinations(STATE_COLUMNS, size)]

    def is_taken(state, filled):
        try:
            with transaction.atomic():
                return rows.update(state=state, **values_of(filled)) == 1
        except IntegrityError:
            return False

    with transaction.atomic():
        for state, (required, optional) in COLUMNS.items():
            fitting = [each for each in combinations if set(required) <= each <= {*required, *optional}]
            assert [each for each in combinations if is_taken(state, each)] == fitting, state
        assert not any(is_taken("unknown", each) for each in combinations)
    assert set(COLUMNS) == set(State)
