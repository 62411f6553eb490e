"""The types and constants that the built-in rules are made of."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from celery_resilient.classify.finding import Verdict


class Match(NamedTuple):
    """The result of a rule that recognises an error.

    `subject` starts the reason, as in "HTTP 503"; it defaults to the error's class name. A wrapped
    error overrides this match only with a verdict in `overridden_by`.
    """

    verdict: Verdict
    subject: str = ""
    overridden_by: frozenset[Verdict] = frozenset()

    def with_subject(self, subject: str) -> "Match":
        return Match(self.verdict, subject, self.overridden_by)


TRANSIENT = Match(Verdict.TRANSIENT)
PERMANENT = Match(Verdict.PERMANENT)
TIMEOUT = Match(Verdict.TIMEOUT)
# Nothing was sent, so this stays transient if it wraps a timeout. A wrapped certificate failure is permanent.
NEVER_CONNECTED = Match(Verdict.TRANSIENT, overridden_by=frozenset({Verdict.PERMANENT}))
# For a library's general network error, which may wrap a certificate failure or a read timeout.
CONNECTION_FAILED = Match(Verdict.TRANSIENT, overridden_by=frozenset({Verdict.PERMANENT, Verdict.TIMEOUT}))

# A function returns None to leave the error to the rule of a base class, or to what it wraps.
Rule = Match | Callable[[BaseException], Match | None]


class Family(NamedTuple):
    """Rules by class name, for the classes defined in or under any of `packages`."""

    name: str
    packages: tuple[str, ...]
    rules: Mapping[str, Rule]
