"""A job's states, the transitions between them, and the columns that each state has.

`django_celery_resilient.ledger.transitions` performs each transition in the function of the same name, and
the database refuses a row whose columns do not fit its state.
"""

from enum import StrEnum
from typing import NamedTuple


class State(StrEnum):
    QUEUED = "queued"
    """It is new, and runs as soon as a worker has room."""
    WAITING = "waiting"
    """It runs once `due_at` has come. `waiting_for` says why it waits."""
    HELD = "held"
    """It waits at a gate, and not for a time: a pause, a breaker, a signal, its children or its parent."""
    CLAIMED = "claimed"
    """A worker has taken it. It may have started a moment ago."""
    RUNNING = "running"
    INLINE = "inline"
    """It runs in its caller, under `now()`. A worker takes it over at `due_at`, which the caller renews."""
    FINISHING = "finishing"
    """Its outcome is recorded, and its worker is notifying Celery: the backend, successors and hooks."""
    UNNOTIFIED = "unnotified"
    """Its outcome is recorded, but notifying Celery was cut short. A worker will do that again."""
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    """It failed with no dead letter: its error is in `throws`, or was raised to the caller of `now()`."""
    DEAD = "dead"
    DISCARDED = "discarded"
    CANCELLED = "cancelled"
    PUBLISHED = "published"
    """It was handed to the broker, which alone can deliver it."""


PENDING = (State.QUEUED, State.WAITING, State.HELD)
CLAIMABLE = (State.QUEUED, State.WAITING, State.UNNOTIFIED)
ON_A_WORKER = (State.CLAIMED, State.RUNNING, State.FINISHING)
EXECUTING = (State.CLAIMED, State.RUNNING, State.INLINE)
"""The states in which the job's body may be running."""
UNFINISHED = (*PENDING, *EXECUTING, State.FINISHING, State.UNNOTIFIED)
CLOSED = (State.SUCCEEDED, State.FAILED, State.DISCARDED, State.CANCELLED, State.PUBLISHED)
"""The states from which a job is pruned, at its `due_at`."""


class Transition(NamedTuple):
    name: str
    sources: tuple[State, ...]
    target: State


_STARTED = (State.CLAIMED, State.RUNNING)
_WITH_A_LETTER = (State.DEAD, State.FINISHING, State.UNNOTIFIED)

TRANSITIONS = (
    Transition("insert", (), State.QUEUED),
    Transition("insert", (), State.WAITING),
    Transition("insert", (), State.HELD),  # A child.
    Transition("insert", (), State.INLINE),
    Transition("insert", (), State.SUCCEEDED),
    Transition("insert", (), State.FAILED),
    Transition("claim", (State.QUEUED, State.WAITING), State.CLAIMED),
    Transition("claim", (State.UNNOTIFIED,), State.FINISHING),
    Transition("unclaim", (State.CLAIMED,), State.QUEUED),
    Transition("unclaim", (State.CLAIMED,), State.WAITING),
    Transition("unclaim", (State.FINISHING,), State.UNNOTIFIED),
    Transition("start", _STARTED, State.RUNNING),
    Transition("record_attempt", _STARTED, State.RUNNING),
    Transition("record_attempt", (State.INLINE,), State.INLINE),
    Transition("reschedule", EXECUTING, State.WAITING),
    Transition("reschedule", (State.FINISHING,), State.UNNOTIFIED),
    Transition("hold", (State.QUEUED, State.WAITING, *_STARTED), State.HELD),
    Transition("release", (State.HELD,), State.QUEUED),
    Transition("make_due", PENDING, State.WAITING),
    Transition("make_due", (State.UNNOTIFIED,), State.UNNOTIFIED),
    Transition("debounce", (*PENDING, *_STARTED), State.WAITING),  # Its body has not been let in.
    Transition("record_outcome", (*EXECUTING, State.FINISHING), State.FINISHING),
    Transition("finish", (*EXECUTING, State.FINISHING), State.SUCCEEDED),
    Transition("finish", (State.INLINE, State.FINISHING), State.FAILED),
    Transition("finish", (State.FINISHING,), State.DEAD),
    Transition("finish", (State.CLAIMED,), State.PUBLISHED),
    Transition("rescue", EXECUTING, State.WAITING),
    Transition("rescue", (State.FINISHING,), State.UNNOTIFIED),
    Transition("cancel", (*PENDING, *EXECUTING), State.CANCELLED),
    Transition("cancel", (*PENDING, *EXECUTING), State.DEAD),  # A replay, whose letter opens again.
    Transition("replay", _WITH_A_LETTER, State.WAITING),
    Transition("discard", _WITH_A_LETTER, State.DISCARDED),
)


class Columns(NamedTuple):
    """Which of `STATE_COLUMNS` a state must have, and which it may have. The others are NULL."""

    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()

    @property
    def empty(self) -> tuple[str, ...]:
        return tuple(name for name in STATE_COLUMNS if name not in self.required + self.optional)


STATE_COLUMNS = ("due_at", "waiting_for", "gate", "token", "worker", "outcome")

COLUMNS = {
    State.QUEUED: Columns(("due_at",)),
    State.WAITING: Columns(("due_at", "waiting_for")),
    State.HELD: Columns(("gate", "waiting_for"), optional=("due_at",)),
    # It keeps its place in the queue, in case it is given back.
    State.CLAIMED: Columns(("token", "worker", "due_at"), optional=("waiting_for",)),
    State.RUNNING: Columns(("token", "worker")),
    State.INLINE: Columns(("token", "due_at")),
    State.FINISHING: Columns(("token", "outcome"), optional=("worker",)),
    State.UNNOTIFIED: Columns(("due_at", "outcome")),
    State.DEAD: Columns(),
    **dict.fromkeys(CLOSED, Columns(("due_at",))),
}

_SOURCES = {(each.name, each.target): each.sources for each in TRANSITIONS}


def sources(transition: str, target: State) -> tuple[State, ...]:
    """The states from which the transition may move a job to `target`."""
    return _SOURCES[transition, target]
