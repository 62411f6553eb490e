"""How long to wait after a failed attempt."""

from collections.abc import Callable

from celery_resilient.policy import Policy

Random = Callable[[], float]

_GOLDEN = (1 + 5**0.5) / 2
_JITTERED_SHARE = {"none": 0.0, "equal": 0.5, "full": 1.0}
_RETRY_AFTER_SPREAD = 0.1


def wait(policy: Policy, failures: int, random: Random, at_least: float | None = None) -> float:
    """Seconds to wait after the job's nth failure.

    `at_least` is a server's Retry-After. It is spread upward only, so that the jobs that a server
    turned away together do not come back together.
    """
    longest = ceiling(policy, failures)
    drawn = longest * (1 - _JITTERED_SHARE[policy.jitter] * (1 - random()))
    if at_least is None or drawn > at_least:
        return drawn
    return at_least if policy.jitter == "none" else at_least * (1 + _RETRY_AFTER_SPREAD * random())


def ceiling(policy: Policy, failures: int) -> float:
    """The wait after the nth failure, before jitter."""
    if policy.delays:
        return policy.delays[min(failures, len(policy.delays)) - 1]
    if policy.backoff == "fixed" or not policy.delay:
        return policy.delay
    try:
        return min(policy.delay * _growth(policy, failures), policy.max_delay)
    except OverflowError:
        return policy.max_delay


def _growth(policy: Policy, failures: int) -> float:
    if policy.backoff == "linear":
        return failures
    if policy.backoff == "fibonacci":
        return round(_GOLDEN**failures / 5**0.5)
    return policy.multiplier ** (failures - 1)
