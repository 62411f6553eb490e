"""Apply the built-in rules to an error and to the errors that it wraps."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

from celery_resilient.classify import general
from celery_resilient.classify.class_names import dotted_names
from celery_resilient.classify.families import FAMILIES
from celery_resilient.classify.finding import Finding, make_finding
from celery_resilient.classify.rules import Match, Rule

# Each rule comes with the name that its findings give as their source.
_NamedRules = tuple[tuple[str, Rule], ...]

_LIBRARY_RULES = {
    f"{package}.{name}": (family.name, rule)
    for family in FAMILIES
    for package in family.packages
    for name, rule in family.rules.items()
}
_GENERAL_RULES = tuple(("general", rule) for rule in general.RULES)


def apply_library_rules(chain: Sequence[BaseException]) -> Finding | None:
    return _decide(_matches(chain, _library_rules_for))


def apply_general_rules(chain: Sequence[BaseException]) -> Finding | None:
    return _decide(_matches(chain, lambda _: _GENERAL_RULES))


def _decide(matches: Iterator[tuple[Match, str]]) -> Finding | None:
    """Use the outermost error's match, unless it lets the verdict of a wrapped error override it."""
    finding, allowed = None, None
    for match, source in matches:
        if allowed is None or match.verdict in allowed:
            finding = make_finding(match.subject, match.verdict, f"built-in {source} rule")
        allowed = match.overridden_by if allowed is None else allowed & match.overridden_by
        if not allowed:
            break
    return finding


def _matches(
    chain: Sequence[BaseException], rules_for: Callable[[type], _NamedRules]
) -> Iterator[tuple[Match, str]]:
    """Yield the first match of each error in the chain."""
    for error in chain:
        for source, rule in rules_for(type(error)):
            if match := _apply(rule, error):
                yield match.with_subject(match.subject or type(error).__name__), source
                break


def _apply(rule: Rule, error: BaseException) -> Match | None:
    try:
        return rule if isinstance(rule, Match) else rule(error)
    except Exception:  # The error lacks something that the rule expects, so the rule does not apply.
        return None


@lru_cache(maxsize=1024)
def _library_rules_for(cls: type) -> _NamedRules:
    names = dict.fromkeys(name for base in cls.__mro__ for name in dotted_names(base))
    return tuple(_LIBRARY_RULES[name] for name in names if name in _LIBRARY_RULES)
