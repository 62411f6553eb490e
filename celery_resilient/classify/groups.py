"""Classify an error that holds several others, from the findings of its members."""

from collections.abc import Sequence

from celery_resilient.classify.attributes import is_a, read
from celery_resilient.classify.finding import Finding, Verdict

# A retry helps only if it helps every member, so the first of these verdicts that occurs decides.
_PRECEDENCE = (Verdict.PERMANENT, None, Verdict.TIMEOUT, Verdict.TRANSIENT)


def members(chain: Sequence[BaseException]) -> list[BaseException]:
    """Return the errors in the chain's first group, with nested exception groups flattened."""
    pending = next(filter(None, map(_direct_members, chain)), [])[::-1]
    seen: dict[int, BaseException] = {}
    while pending:
        error = pending.pop()
        if id(error) not in seen:
            seen[id(error)] = error
            pending += reversed(error.exceptions) if is_a(error, BaseExceptionGroup) else ()
    return [error for error in seen.values() if not is_a(error, BaseExceptionGroup)]


def _direct_members(error: BaseException) -> list[BaseException]:
    """Return an exception group's members, or the `errors` in which a client keeps one for each host."""
    held = read(error, "exceptions" if is_a(error, BaseExceptionGroup) else "errors")
    values = list(held.values()) if is_a(held, dict) else list(held) if type(held) in (list, tuple) else []
    return values if all(is_a(value, BaseException) for value in values) else []


def combine(findings: Sequence[Finding]) -> Finding:
    """Return the finding that decides for the group, with the longest wait of any member."""
    worst = min(findings, key=lambda finding: _PRECEDENCE.index(finding.verdict))
    waits = [finding.retry_after for finding in findings if finding.retry_after is not None]
    wait = None if worst.verdict is Verdict.PERMANENT else max(waits, default=None)
    return Finding(worst.verdict, f"{worst.why}, in a group of {len(findings)}", wait)
