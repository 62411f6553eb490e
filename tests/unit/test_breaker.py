import pytest

from celery_resilient import Breaker
from celery_resilient.core.breaker import next_cooldown, ramp, should_open

BREAKER = Breaker(failures=3, cooldown=10, max_cooldown=35)


@pytest.mark.parametrize(
    ("history", "opens"),
    [
        ("xx", False),
        ("xxx", True),
        ("x.x.x", True),
        ("." * 50 + "xxx", True),
        ("." * 50 + "xx.x", False),
        ("x...." * 10 + "x", False),
        ("." * 50 + ".x" * 6, True),
    ],
)
def test_it_opens_on_enough_failures_that_are_half_of_the_recent_attempts(history, opens):
    failures, successes = ([when for when, outcome in enumerate(history) if outcome == kind] for kind in "x.")
    assert should_open(BREAKER, failures, successes) is opens


def test_the_cooldown_doubles_up_to_its_cap():
    assert [next_cooldown(BREAKER, last) for last in (0, 10, 20, 35)] == [10, 20, 35, 35]


def test_the_ramp_doubles_each_second_within_the_release_rate():
    assert [ramp(elapsed, 20) for elapsed in (0, 1, 2, 3, 1e9)] == [4, 8, 16, 20, 20]
