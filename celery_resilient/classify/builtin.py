"""Apply the built-in rules to an error and to the errors that it wraps."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from celery_resilient.classify.families import FAMILIES
from celery_resilient.classify.finding import Finding, found
from celery_resilient.classify.names import spellings
from celery_resilient.classify.reading import is_a, read
from celery_resilient.classify.rules import Rule, Ruling

_LONGEST_CHAIN = 16
_RULES = {
    f"{package}.{name}": (family.name, rule)
    for family in FAMILIES
    for package in family.packages
    for name, rule in family.rules.items()
}
_LIBRARIES = {package.partition(".")[0] for family in FAMILIES for package in family.packages} - {"builtins"}


def unwrap(error: BaseException) -> list[BaseException]:
    """Return the error and those inside it, outermost first, each once."""
    chain: dict[int, BaseException] = {}
    pending = [error]
    while pending and len(chain) < _LONGEST_CHAIN:
        link = pending.pop()
        if id(link) not in chain:
            chain[id(link)] = link
            pending += [inner for inner in reversed(_wrapped(link)) if is_a(inner, BaseException)]
    return list(chain.values())


def _wrapped(error: BaseException) -> list[object]:
    inner = [read(error, name) for name in ("__cause__", "orig", "reason", "cause")]
    library = _package(type(error).__module__)
    if library in _LIBRARIES:
        inner += [read(error, "args", 0), read(error, "args", 1)]
        # A context that the library did not catch itself is only what its caller was busy handling.
        catcher = read(error, "__context__", "__traceback__", "tb_frame", "f_globals", "__name__")
        if _package(catcher) == library:
            inner.append(error.__context__)
    return inner


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def judge(chain: Sequence[BaseException]) -> Finding | None:
    """Take the outermost ruling, unless it yields to one further in."""
    finding, open_to = None, None
    for ruling, family in _rulings(chain):
        if open_to is None or ruling.verdict in open_to:
            finding = found(ruling.subject, ruling.verdict, f"built-in {family} rule")
        open_to = ruling.yields_to if open_to is None else open_to & ruling.yields_to
        if not open_to:
            break
    return finding


def _rulings(chain: Sequence[BaseException]) -> Iterator[tuple[Ruling, str]]:
    for error in chain:
        cls: type = type(error)
        for family, rule in _rules_for(cls):
            if ruling := _apply(rule, error):
                yield ruling.about(ruling.subject or cls.__name__), family
                break


def _apply(rule: Rule, error: BaseException) -> Ruling | None:
    try:
        return rule if isinstance(rule, Ruling) else rule(error)
    except Exception:  # The error is not shaped as its library makes it, so this rule does not know it.
        return None


@lru_cache(maxsize=1024)
def _rules_for(cls: type) -> tuple[tuple[str, Rule], ...]:
    names = dict.fromkeys(name for base in cls.__mro__ for name in spellings(base))
    return tuple(_RULES[name] for name in names if name in _RULES)
