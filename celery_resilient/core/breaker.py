"""When a breaker opens, how long it stays open, and how fast it lets go."""

from collections.abc import Collection
from enum import Enum, auto

from celery_resilient.policy import Breaker

MEMORY = 3600
"""Seconds after which an attempt is no longer recent."""

_SUCCESS_LAG = 0.03
_FIRST_RATE, _TOP_RATE = 4, 2000


class Admission(Enum):
    """What the breakers and pauses say to a job that is about to call out."""

    FREE = auto()
    PROBE = auto()
    HELD = auto()
    FENCED = auto()


def window(breaker: Breaker) -> int:
    """How many attempts are recent. With fewer, one failure in five would often open it by chance."""
    return 4 * breaker.failures


def should_open(breaker: Breaker, failures: Collection[float], successes: Collection[float]) -> bool:
    """Judge by the times at which different jobs last failed, and the times of the latest successes."""
    # Successes are written in batches, so the very latest are not known yet.
    attempts = [(when, True) for when in failures] + [(when + _SUCCESS_LAG, False) for when in successes]
    recent = [failed for _, failed in sorted(attempts, reverse=True)[: window(breaker)]]
    in_a_row = all(recent[: breaker.failures])
    return sum(recent) >= breaker.failures and (in_a_row or 2 * sum(recent) >= len(recent))


def next_cooldown(breaker: Breaker, last: float) -> float:
    return min(max(2 * last, breaker.cooldown), breaker.max_cooldown)


def ramp(elapsed: float, limit: float | None) -> float:
    """Jobs a second to release, `elapsed` seconds after the probe succeeded. It doubles every second."""
    return min(_FIRST_RATE * 2.0 ** min(elapsed, 30), _TOP_RATE, limit or _TOP_RATE)
