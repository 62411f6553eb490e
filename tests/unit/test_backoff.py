import pytest
from hypothesis import given
from hypothesis import strategies as st

from celery_resilient.core.backoff import ceiling, wait
from celery_resilient.policy import BACKOFFS, DEFAULTS, JITTERS

policies = st.builds(
    DEFAULTS.override,
    backoff=st.sampled_from(BACKOFFS),
    jitter=st.sampled_from(JITTERS),
    delay=st.floats(0, 100),
    multiplier=st.floats(1, 1000),
    max_delay=st.floats(100, 1e6),
)
failures = st.integers(1, 10_000)
draws = st.floats(0, 1, exclude_max=True)


@pytest.mark.parametrize(
    ("changes", "waits"),
    [
        ({"backoff": "exponential"}, [2, 4, 8, 16, 20, 20]),
        ({"backoff": "linear"}, [2, 4, 6, 8, 10, 12]),
        ({"backoff": "fibonacci"}, [2, 2, 4, 6, 10, 16]),
        ({"backoff": "fixed"}, [2] * 6),
        ({"delays": [1, 60, 5]}, [1, 60, 5, 5, 5, 5]),
    ],
)
def test_each_curve_has_its_shape(changes, waits):
    policy = DEFAULTS.override(delay=2, max_delay=20, **changes)
    assert [ceiling(policy, failure) for failure in range(1, 7)] == waits


@given(policies, failures)
def test_waits_never_shrink_overflow_or_pass_the_cap(policy, failure):
    assert policy.delay <= ceiling(policy, failure) <= ceiling(policy, failure + 1) <= policy.max_delay


@given(policies, failures, draws)
def test_jitter_stays_inside_its_band(policy, failure, draw):
    longest = ceiling(policy, failure)
    least = {"none": longest, "equal": longest / 2, "full": 0}[policy.jitter]
    assert least <= wait(policy, failure, lambda: draw) <= longest


def test_jitter_is_alive_at_the_cap():
    assert [wait(DEFAULTS, 10_000, lambda draw=draw: draw) for draw in (0, 0.5)] == [300, 450]


@given(policies, failures, draws, st.floats(0, 86400))
def test_retry_after_is_a_minimum(policy, failure, draw, retry_after):
    waited = wait(policy, failure, lambda: draw, retry_after)
    assert retry_after <= waited <= max(1.1 * retry_after, ceiling(policy, failure))
