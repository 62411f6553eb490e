"""The vocabulary that the built-in rules are written in."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from celery_resilient.classify.finding import Verdict


class Ruling(NamedTuple):
    """One rule's view of one error.

    `subject` is what was judged, if not the class. A wrapped error overrules this ruling only with
    a verdict in `yields_to`.
    """

    verdict: Verdict
    subject: str = ""
    yields_to: frozenset[Verdict] = frozenset()

    def about(self, subject: str) -> "Ruling":
        return Ruling(self.verdict, subject, self.yields_to)


TRANSIENT = Ruling(Verdict.TRANSIENT)
PERMANENT = Ruling(Verdict.PERMANENT)
TIMEOUT = Ruling(Verdict.TIMEOUT)
# Nothing was sent, so a timeout inside is harmless; a failed certificate inside is still final.
NEVER_CONNECTED = Ruling(Verdict.TRANSIENT, yields_to=frozenset({Verdict.PERMANENT}))
# A catch-all for network trouble, which may hide a failed certificate or an unanswered call.
CONNECTION_FAILED = Ruling(Verdict.TRANSIENT, yields_to=frozenset({Verdict.PERMANENT, Verdict.TIMEOUT}))

# A function returns None to leave the error to the rule of a base class, or to what it wraps.
Rule = Ruling | Callable[[BaseException], Ruling | None]


class Family(NamedTuple):
    """Rules by class name, for the classes defined in or under any of `packages`."""

    name: str
    packages: tuple[str, ...]
    rules: Mapping[str, Rule]
