import pytest
from hypothesis import given
from hypothesis import strategies as st

from celery_resilient import Verdict
from celery_resilient.core.decision import Cause, Failure, GiveUp, Progress, Reason, Wait, decide
from celery_resilient.policy import DEFAULTS

NOW = 1000.0
POLICY = DEFAULTS.override(max_attempts=3, delay=10, jitter="none")
TRANSIENT = Failure(Cause.ERROR, "HTTP 503 is transient", Verdict.TRANSIENT)
TIMEOUT = Failure(Cause.TIMEOUT, "timed out", Verdict.TIMEOUT)
UNKNOWN = Failure(Cause.ERROR, "KeyError is not known")
CRASH = Failure(Cause.CRASH, "its worker died")


def after(setback, policy=POLICY, **progress):
    return decide(setback, Progress(**progress), policy, NOW, lambda: 0.5)


def test_a_wait_says_why_in_words():
    decision = after(Failure(Cause.ERROR, "HTTP 503 is transient", Verdict.TRANSIENT, after=40), failures=1)
    assert decision == Wait(NOW + 40, "HTTP 503 is transient; attempt 2 of 3; Retry-After 40 s", Progress(2))


@given(st.integers(1, 50))
def test_a_job_gets_exactly_its_attempts(most):
    policy, progress, runs = POLICY.override(max_attempts=most), Progress(), 1
    while isinstance(decision := decide(TRANSIENT, progress, policy, NOW, lambda: 0.5), Wait):
        progress, runs = decision.progress, runs + 1
    assert (runs, decision.reason) == (most, Reason.EXHAUSTED)


@pytest.mark.parametrize(
    ("setback", "changes", "progress", "reason"),
    [
        (Failure(Cause.ERROR, "", Verdict.PERMANENT), {}, {}, Reason.PERMANENT),
        (UNKNOWN, {}, {}, Reason.UNKNOWN_ERROR),
        (UNKNOWN, {"on_unknown": "retry"}, {"failures": 2}, Reason.EXHAUSTED),
        (TIMEOUT, {"on_timeout": "dead_letter"}, {}, Reason.TIMEOUT),
        (TIMEOUT, {}, {"failures": 2}, Reason.TIMEOUT),
        (CRASH, {}, {"crashes": 3}, Reason.CRASHED),
        (TRANSIENT, {"deadline": 15}, {"started_at": NOW - 6}, Reason.DEADLINE),
        (Failure(Cause.SNOOZE, "", after=60), {"deadline": 15}, {"started_at": NOW}, Reason.DEADLINE),
        (TRANSIENT, {}, {"started_at": NOW, "expires_at": NOW + 9}, Reason.EXPIRED),
        (
            Failure(Cause.ERROR, "", fatal=Reason.CODE_CHANGED),
            {"on_unknown": "retry"},
            {},
            Reason.CODE_CHANGED,
        ),
    ],
)
def test_each_end_has_its_reason(setback, changes, progress, reason):
    decision = after(setback, POLICY.override(**changes), **progress)
    assert isinstance(decision, GiveUp)
    assert decision.reason is reason


def test_crashes_are_counted_apart_from_attempts():
    assert after(CRASH, failures=2, crashes=2) == Wait(
        NOW, "its worker died; crash 2 of 3", Progress(2, 0, 2)
    )


@pytest.mark.parametrize("cause", [Cause.SNOOZE, Cause.SHUTDOWN, Cause.REQUEUE])
def test_a_wait_that_is_no_failure_spends_nothing(cause):
    assert after(Failure(cause, "", after=7), failures=2) == Wait(NOW + 7, "", Progress(2))


def test_celerys_own_retry_has_its_own_count():
    assert after(Failure(Cause.RETRY, "", after=7), failures=2).progress == Progress(2, 1)


def test_a_probe_spends_no_attempt_even_on_its_last():
    probe = Failure(Cause.ERROR, "", Verdict.TRANSIENT, free=True)
    assert after(probe, failures=2) == Wait(NOW + 20, "; a breaker's probe spends no attempt", Progress(2))
