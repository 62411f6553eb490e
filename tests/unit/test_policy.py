import math
from datetime import timedelta

import pytest

from celery_resilient import Breaker, Policy, PolicyError
from celery_resilient.policy import declared, resolve


def test_the_defaults_are_the_documented_ones():
    policy = Policy("plain")
    assert (policy.max_attempts, policy.delay, policy.multiplier, policy.max_delay) == (10, 5, 2, 600)
    assert (policy.backoff, policy.jitter, policy.on_timeout) == ("exponential", "equal", "retry")
    assert (policy.on_unknown, policy.max_crashes, policy.keep_succeeded) == ("dead_letter", 3, 86400)


def test_durations_are_seconds_or_timedeltas():
    policy = Policy("spelled", delay=timedelta(minutes=1), delays=[1, timedelta(hours=1)], timeout=2.5)
    assert (policy.delay, policy.delays, policy.timeout) == (60, (1, 3600), 2.5)


def test_choices_may_be_spelled_loosely():
    policy = Policy(" loose ", backoff=" Linear", on_timeout="Dead-Letter")
    assert (policy.name, policy.backoff, policy.on_timeout) == ("loose", "linear", "dead_letter")


def test_error_classes_are_kept_as_names():
    policy = Policy("classes", retry_on=KeyError, fail_on=[PolicyError, "requests.HTTPError"])
    assert policy.retry_on == ("KeyError",)
    assert policy.fail_on == ("celery_resilient.policy.PolicyError", "requests.HTTPError")


@pytest.mark.parametrize(
    ("field", "value", "says"),
    [
        ("max_attempts", 0, "whole number"),
        ("max_attempts", True, "whole number"),
        ("max_crashes", 1.5, "whole number"),
        ("backoff", "exponental", "Did you mean 'exponential'"),
        ("jitter", None, "one of"),
        ("delay", -1, "between 0"),
        ("delay", "5s", "seconds or a timedelta"),
        ("delay", math.nan, "between 0"),
        ("delay", 601, "longer than max_delay"),
        ("multiplier", 0.5, "1 or more"),
        ("delays", [], "one or more"),
        ("timeout", 0, "longer than 0"),
        ("deadline", math.inf, "100 years"),
        ("retry_on", [int], "exception classes"),
        ("fail_on", ["not a name"], "exception classes"),
        ("breaker", 5, "a Breaker"),
        ("release_per_second", 0, "or more"),
    ],
)
def test_an_impossible_value_is_refused_with_its_field_and_the_reason(field, value, says):
    with pytest.raises(PolicyError, match=says) as refused:
        Policy("impossible", **{field: value})
    assert refused.value.field == field
    assert field in str(refused.value)
    assert "impossible" not in declared()


def test_a_class_cannot_be_both_retried_and_failed():
    with pytest.raises(PolicyError, match="both list KeyError"):
        Policy("torn", retry_on=[KeyError], fail_on=["KeyError"])


def test_a_breaker_is_checked_too():
    with pytest.raises(PolicyError, match="longer than max_cooldown"):
        Breaker(cooldown=60, max_cooldown=30)


def test_a_name_finds_the_declared_policy_or_starts_from_the_defaults():
    written = Policy("written", max_attempts=4)
    assert resolve("written") is written
    assert (resolve("admin only").name, resolve("admin only").max_attempts) == ("admin only", 10)
    assert "admin only" not in declared()


def test_an_override_is_checked_and_leaves_the_declared_policy_alone():
    written = Policy("left alone")
    assert written.override(max_attempts=2).max_attempts == 2
    assert resolve("left alone").max_attempts == 10
    with pytest.raises(PolicyError):
        written.override(max_delay=1)
