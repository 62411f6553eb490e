"""The one rule that says what follows an attempt that did not succeed: a wait, or a dead letter."""

from dataclasses import dataclass, replace
from enum import StrEnum

from celery_resilient.classify import Finding, Verdict
from celery_resilient.core import backoff
from celery_resilient.core.durations import in_words
from celery_resilient.policy import Policy


class Cause(StrEnum):
    """Why a job did not go on, and so what it waits for."""

    ERROR = "error"
    TIMEOUT = "timeout"
    CRASH = "crash"
    SHUTDOWN = "shutdown"
    RETRY = "retry"
    """Celery's own `retry()`, which keeps its own count."""
    REQUEUE = "requeue"
    SNOOZE = "snooze"
    SLEEP = "sleep"
    POLL = "poll"
    SIGNAL = "signal"
    CHILDREN = "children"
    PARENT = "parent"
    """It is a child that its parent's step has not released."""
    ETA = "eta"
    BREAKER = "breaker"
    PAUSE = "pause"
    UNIQUE = "unique"
    """Another job with its unique key has started, and has not ended."""
    REPLAY = "replay"
    NOTIFY = "notify"
    """The broker or the result backend would not take the job's state."""


INTERRUPTIONS = (Cause.CRASH, Cause.SHUTDOWN)
"""The causes after which nobody knows how far the attempt had got."""


class Reason(StrEnum):
    """Why a job is a dead letter."""

    PERMANENT = "permanent"
    UNKNOWN_ERROR = "unknown_error"
    EXHAUSTED = "exhausted"
    TIMEOUT = "timeout"
    DEADLINE = "deadline"
    CRASHED = "crashed"
    EXPIRED = "expired"
    UNREGISTERED = "unregistered"
    UNDECODABLE = "undecodable"
    CHORD_BROKEN = "chord_broken"
    CODE_CHANGED = "code_changed"
    CANCELLED = "cancelled"
    """One of its children was cancelled."""


@dataclass(frozen=True, slots=True)
class Failure:
    """What happened in place of success."""

    cause: Cause
    why: str
    verdict: Verdict | None = None
    after: float | None = None
    """Seconds: the least wait after a failure, and the very wait for any other cause."""
    fatal: Reason | None = None
    """Set when no policy can save the job."""
    free: bool = False
    """The job was a breaker's probe, so a transient failure spends no attempt."""

    @classmethod
    def of(cls, finding: Finding) -> "Failure":
        """The failure for a classified error."""
        cause = Cause.TIMEOUT if finding.verdict is Verdict.TIMEOUT else Cause.ERROR
        return cls(cause, finding.why, finding.verdict, finding.retry_after)


@dataclass(frozen=True, slots=True)
class Progress:
    """What a job, or one of its steps, has used up."""

    failures: int = 0
    retries: int = 0
    crashes: int = 0
    """Counted when the death is noticed, so that a job cannot escape the count by dying again."""
    started_at: float | None = None
    expires_at: float | None = None

    def started(self, at: float) -> "Progress":
        return Progress(self.failures, self.retries, self.crashes, at, self.expires_at)

    def has_expired_unstarted(self, now: float) -> bool:
        """Whether Celery would revoke the job.

        An expiry that cuts off a retry makes a dead letter instead.
        """
        return self.started_at is None and self.expires_at is not None and self.expires_at <= now


@dataclass(frozen=True, slots=True)
class Wait:
    """The decision to run the job again at `until`."""

    until: float
    why: str
    progress: Progress


@dataclass(frozen=True, slots=True)
class GiveUp:
    """The decision to make no further attempt."""

    reason: Reason
    why: str
    progress: Progress


Decision = Wait | GiveUp


def decide(
    failure: Failure, progress: Progress, policy: Policy, now: float, random: backoff.Random
) -> Decision:
    """Decide whether a job waits for another attempt or gives up. It reads nothing but its arguments."""
    if failure.fatal:
        return GiveUp(failure.fatal, failure.why, progress)
    if failure.cause in (Cause.ERROR, Cause.TIMEOUT):
        decision = _after_failure(failure, progress, policy, now, random)
    elif failure.cause is Cause.CRASH:
        decision = _after_crash(failure, progress, policy, now)
    else:
        retries = progress.retries + (failure.cause is Cause.RETRY)
        decision = Wait(now + (failure.after or 0), failure.why, replace(progress, retries=retries))
    if isinstance(decision, Wait) and (cutoff := cutoff_before(decision.until, progress, policy)):
        return GiveUp(cutoff.reason, f"{decision.why}; {cutoff.why}", decision.progress)
    return decision


def deadline_of(progress: Progress, policy: Policy) -> float | None:
    """When the job's deadline passes. It has none before its first attempt."""
    if policy.deadline is None or progress.started_at is None:
        return None
    return progress.started_at + policy.deadline


def cutoff_before(moment: float, progress: Progress, policy: Policy) -> GiveUp | None:
    """The end that the job's deadline or its message's expiry puts to it by `moment`, if any."""
    deadline = deadline_of(progress, policy)
    if deadline is not None and moment >= deadline:
        length = in_words(policy.deadline or 0)
        return GiveUp(Reason.DEADLINE, f"the deadline of {length} allows no further attempt", progress)
    if progress.started_at is not None and progress.expires_at is not None and moment >= progress.expires_at:
        return GiveUp(Reason.EXPIRED, "the message's expiry allows no further attempt", progress)
    return None


def _after_failure(
    failure: Failure, progress: Progress, policy: Policy, now: float, random: backoff.Random
) -> Decision:
    spent = replace(progress, failures=progress.failures + 1)
    if failure.verdict is Verdict.PERMANENT:
        return GiveUp(Reason.PERMANENT, failure.why, spent)
    if failure.verdict is None and policy.on_unknown != "retry":
        return GiveUp(Reason.UNKNOWN_ERROR, failure.why, spent)
    if failure.cause is Cause.TIMEOUT and policy.on_timeout != "retry":
        return GiveUp(Reason.TIMEOUT, f"{failure.why}; it may have gone through, so it is not retried", spent)
    if failure.free:
        why, spent = f"{failure.why}; a breaker's probe spends no attempt", progress
    else:
        why = f"{failure.why}; attempt {spent.failures} of {policy.max_attempts}"
        if spent.failures >= policy.max_attempts:
            return GiveUp(Reason.TIMEOUT if failure.cause is Cause.TIMEOUT else Reason.EXHAUSTED, why, spent)
    if failure.after is not None:
        why += f"; Retry-After {in_words(failure.after)}"
    return Wait(now + backoff.wait(policy, max(spent.failures, 1), random, failure.after), why, spent)


def _after_crash(failure: Failure, progress: Progress, policy: Policy, now: float) -> Decision:
    why = f"{failure.why}; crash {progress.crashes} of {policy.max_crashes}"
    if progress.crashes >= policy.max_crashes:
        return GiveUp(Reason.CRASHED, why, progress)
    return Wait(now, why, progress)
