"""One finding for an exception group, from those of its members."""

from collections.abc import Sequence

from celery_resilient.classify.finding import Finding, Verdict
from celery_resilient.classify.reading import is_a

# A retry must get past every member, so the least hopeful one speaks for the group.
_LEAST_HOPEFUL_FIRST = (Verdict.PERMANENT, None, Verdict.TIMEOUT, Verdict.TRANSIENT)


def members(chain: Sequence[BaseException]) -> list[BaseException]:
    """Return the errors in the chain's first group, however deeply it nests them."""
    first = next((link for link in chain if is_a(link, BaseExceptionGroup)), None)
    pending: list[BaseException] = [] if first is None else [first]
    seen: dict[int, BaseException] = {}
    while pending:
        error = pending.pop()
        if id(error) not in seen:
            seen[id(error)] = error
            pending += reversed(error.exceptions) if is_a(error, BaseExceptionGroup) else ()
    return [error for error in seen.values() if not is_a(error, BaseExceptionGroup)]


def combine(findings: Sequence[Finding]) -> Finding:
    worst = min(findings, key=lambda finding: _LEAST_HOPEFUL_FIRST.index(finding.verdict))
    waits = [finding.retry_after for finding in findings if finding.retry_after is not None]
    wait = None if worst.verdict is Verdict.PERMANENT else max(waits, default=None)
    return Finding(worst.verdict, f"{worst.why}, in a group of {len(findings)}", wait)
