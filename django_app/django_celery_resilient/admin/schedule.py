"""What a policy does to a job that fails every time, found by asking the decision that workers ask."""

from typing import NamedTuple

from celery_resilient.classify import Verdict
from celery_resilient.core.decision import Cause, Failure, GiveUp, Progress, decide
from celery_resilient.policy import Policy

SHOWN = 30
FOLLOWED = 2000

_FAILURE = Failure(Cause.ERROR, "", Verdict.TRANSIENT)


class Row(NamedTuple):
    """The wait before an attempt, and the time from the first attempt to it, at each edge of the jitter."""

    attempt: int
    shortest: float
    longest: float
    earliest: float
    latest: float


class End(NamedTuple):
    """How far a job gets. `death` is None if it was still going when we stopped following it."""

    attempts: int
    elapsed: float
    death: GiveUp | None


class Schedule(NamedTuple):
    waits: list[Row]
    fastest: End
    slowest: End

    @property
    def hidden(self) -> int:
        return self.fastest.attempts - 1 - len(self.waits)


def schedule(policy: Policy) -> Schedule:
    # A deadline cuts the two edges off at different attempts, so the band is drawn without it.
    endless = policy.override(deadline=None)
    early, late = (_starts(endless, luck, SHOWN + 1)[0] for luck in (0, 1))
    fastest, slowest = _end(policy, 0), _end(policy, 1)
    waits = [
        Row(at + 1, early[at] - early[at - 1], late[at] - late[at - 1], early[at], late[at])
        for at in range(1, min(len(early), fastest.attempts))
    ]
    return Schedule(waits, fastest, slowest)


def _end(policy: Policy, luck: float) -> End:
    starts, death = _starts(policy, luck, FOLLOWED)
    return End(len(starts), starts[-1], death)


def _starts(policy: Policy, luck: float, most: int) -> tuple[list[float], GiveUp | None]:
    """When each attempt starts, if every random draw is `luck`."""
    starts, progress = [0.0], Progress(started_at=0)
    while True:
        decision = decide(_FAILURE, progress, policy, starts[-1], lambda: luck)
        if isinstance(decision, GiveUp):
            return starts, decision
        if len(starts) == most:
            return starts, None
        starts.append(decision.until)
        progress = decision.progress
