"""The result of classifying an error."""

from dataclasses import dataclass
from enum import Enum


class Verdict(Enum):
    """What an error says about the next attempt. After a `TIMEOUT` the call may have gone through."""

    TRANSIENT = "transient"
    PERMANENT = "permanent"
    TIMEOUT = "timeout"


@dataclass(frozen=True)
class Finding:
    """A verdict, or `None` when no rule knows the error.

    `why` names the rule, and never quotes the error's message, which can hold secrets.
    `retry_after` is the least number of seconds to wait.
    """

    verdict: Verdict | None
    why: str
    retry_after: float | None = None


def make_finding(subject: str, verdict: Verdict, rule: str) -> Finding:
    words = "a timeout" if verdict is Verdict.TIMEOUT else verdict.value
    return Finding(verdict, f"{subject} is {words} ({rule})")
