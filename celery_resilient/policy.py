"""Policies: how often, how soon and for how long a job is tried."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from difflib import get_close_matches
from functools import cache, partial
from types import MappingProxyType
from typing import Any, Literal, Self

from celery_resilient.classify import class_name
from celery_resilient.core import rates
from celery_resilient.core.durations import Duration, seconds

BACKOFFS = ("exponential", "linear", "fibonacci", "fixed")
JITTERS = ("equal", "full", "none")
REACTIONS = ("retry", "dead_letter")
AFTER_DEAD_LETTER = ("block", "continue")
LONGEST_NAME = 100
LARGEST_COUNT = 2**31 - 1

ErrorClasses = Sequence[type[BaseException] | str] | type[BaseException]


class PolicyError(ValueError):
    """A policy that cannot work. `field` names the value at fault."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True, init=False)
class Breaker:
    """Hold a policy's jobs once `failures` different ones have failed, and probe after a cooldown."""

    failures: int
    cooldown: float
    max_cooldown: float

    def __init__(self, failures: int = 5, cooldown: Duration = 30, max_cooldown: Duration = 600) -> None:
        _assign(self, {"failures": failures, "cooldown": cooldown, "max_cooldown": max_cooldown})
        _require_order(self, "cooldown", "max_cooldown")


@dataclass(frozen=True, init=False)
class Policy:
    """The rules for a job's attempts. Writing one declares it under its name.

    Durations are given as seconds or `timedelta` and read back as seconds. Error classes are read
    back as dotted names.
    """

    name: str
    _: KW_ONLY
    max_attempts: int
    backoff: str
    delay: float
    multiplier: float
    max_delay: float
    delays: tuple[float, ...] | None
    jitter: str
    timeout: float | None
    on_timeout: str
    deadline: float | None
    retry_on: tuple[str, ...]
    fail_on: tuple[str, ...]
    on_unknown: str
    max_crashes: int
    breaker: Breaker | None
    max_concurrency: int | None
    tenant_concurrency: int | None
    max_rate: str | None
    tenant_rate: str | None
    after_dead_letter: str
    release_per_second: float | None
    keep_succeeded: float

    def __init__(
        self,
        name: str,
        *,
        max_attempts: int = 10,
        backoff: Literal["exponential", "linear", "fibonacci", "fixed"] = "exponential",
        delay: Duration = 5,
        multiplier: float = 2,
        max_delay: Duration = 600,
        delays: Sequence[Duration] | None = None,
        jitter: Literal["equal", "full", "none"] = "equal",
        timeout: Duration | None = None,
        on_timeout: Literal["retry", "dead_letter"] = "retry",
        deadline: Duration | None = None,
        retry_on: ErrorClasses = (),
        fail_on: ErrorClasses = (),
        on_unknown: Literal["retry", "dead_letter"] = "dead_letter",
        max_crashes: int = 3,
        breaker: Breaker | None = None,
        max_concurrency: int | None = None,
        tenant_concurrency: int | None = None,
        max_rate: str | None = None,
        tenant_rate: str | None = None,
        after_dead_letter: Literal["block", "continue"] = "block",
        release_per_second: float | None = None,
        keep_succeeded: Duration = 24 * 3600,
    ) -> None:
        given = locals()
        self._set({field.name: given[field.name] for field in fields(self)})
        _declared[self.name] = self

    @property
    def has_limits(self) -> bool:
        return bool(self.max_concurrency or self.tenant_concurrency or self.max_rate or self.tenant_rate)

    def limits(self, *, with_tenant: bool) -> bool:
        """Whether any limit applies to a job that has a tenant, or to one that has none."""
        return self.has_limits if with_tenant else bool(self.max_concurrency or self.max_rate)

    def override(self, **changes: Any) -> Self:
        """Return a checked copy with some fields changed. The copy is not declared."""
        changed = copy.copy(self)
        changed._set(changes)
        return changed

    def _set(self, values: Mapping[str, object]) -> None:
        _assign(self, values)
        if self.delays is None and self.backoff != "fixed":
            _require_order(self, "delay", "max_delay")
        if both := set(self.retry_on) & set(self.fail_on):
            raise PolicyError(f"fail_on and retry_on both list {min(both)}", "fail_on")


def declared() -> Mapping[str, Policy]:
    """The policies that this process's code has written, by name."""
    return MappingProxyType(_declared)


def resolve(policy: Policy | str) -> Policy:
    """Return the code's policy for a name. One that exists only in the admin starts from the defaults."""
    if isinstance(policy, Policy):
        return policy
    return _declared.get(policy.strip()) or _undeclared(policy)


@cache
def _undeclared(name: str) -> Policy:
    return DEFAULTS.override(name=name)


def _assign(target: object, values: Mapping[str, object]) -> None:
    for field, value in values.items():
        try:
            object.__setattr__(target, field, _CLEANERS[field](value, field))
        except ValueError as error:
            raise PolicyError(str(error), field) from None


def _require_order(target: object, first: str, cap: str) -> None:
    low, high = getattr(target, first), getattr(target, cap)
    if low > high:
        raise PolicyError(f"{first} ({low:g} s) is longer than {cap} ({high:g} s): raise {cap}", first)


def _name(value: object, field: str) -> str:
    if not isinstance(value, str) or not 0 < len(value.strip()) <= LONGEST_NAME or not value.isprintable():
        raise ValueError(f"{field} must be text of 1 to {LONGEST_NAME} characters, not {value!r}")
    return value.strip()


def _count(value: object, field: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= LARGEST_COUNT:
        raise ValueError(f"{field} must be a whole number from 1 to {LARGEST_COUNT:,}, not {value!r}")
    return value


def _number(value: object, field: str, least: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < math.inf:
        raise ValueError(f"{field} must be a number, {least:g} or more, not {value!r}")
    return float(value)


def _positive_duration(value: object, field: str) -> float:
    if not (length := seconds(value, field)):
        raise ValueError(f"{field} must be longer than 0 seconds")
    return length


def _choice(value: object, field: str, choices: Sequence[str]) -> str:
    spelled = str(value).strip().lower().replace("-", "_").replace(" ", "_")
    if isinstance(value, str) and spelled in choices:
        return spelled
    hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(spelled, choices, 1))
    raise ValueError(f"{field} must be one of {', '.join(map(repr, choices))}, not {value!r}.{hint}")


def _delays(value: object, field: str) -> tuple[float, ...]:
    if isinstance(value, str) or not isinstance(value, Sequence) or not value:
        raise ValueError(f"{field} must be a list of one or more durations, not {value!r}")
    return tuple(seconds(wait, field) for wait in value)


def _error_classes(value: object, field: str) -> tuple[str, ...]:
    listed = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return tuple(_error_class(item, field) for item in listed)


def _error_class(value: object, field: str) -> str:
    if isinstance(value, type) and issubclass(value, BaseException):
        return class_name(value)
    if isinstance(value, str) and all(part.strip("<>").isidentifier() for part in value.strip().split(".")):
        return value.strip()
    raise ValueError(f"{field} must list exception classes or their dotted names, not {value!r}")


def _rate(value: object, field: str) -> str:
    try:
        return str(rates.parse(str(value)))
    except ValueError as error:
        raise ValueError(f"{field}: {error}") from None


def _breaker(value: object, field: str) -> Breaker:
    if not isinstance(value, Breaker):
        raise ValueError(f"{field} must be a Breaker, not {value!r}")
    return value


def _optional(clean: Callable[[object, str], object]) -> Callable[[object, str], object]:
    return lambda value, field: None if value is None else clean(value, field)


_CLEANERS: dict[str, Callable[[object, str], object]] = {
    "name": _name,
    "max_attempts": _count,
    "backoff": partial(_choice, choices=BACKOFFS),
    "delay": seconds,
    "multiplier": partial(_number, least=1),
    "max_delay": seconds,
    "delays": _optional(_delays),
    "jitter": partial(_choice, choices=JITTERS),
    "timeout": _optional(_positive_duration),
    "on_timeout": partial(_choice, choices=REACTIONS),
    "deadline": _optional(_positive_duration),
    "retry_on": _error_classes,
    "fail_on": _error_classes,
    "on_unknown": partial(_choice, choices=REACTIONS),
    "max_crashes": _count,
    "breaker": _optional(_breaker),
    "max_concurrency": _optional(_count),
    "tenant_concurrency": _optional(_count),
    "max_rate": _optional(_rate),
    "tenant_rate": _optional(_rate),
    "after_dead_letter": partial(_choice, choices=AFTER_DEAD_LETTER),
    "release_per_second": _optional(partial(_number, least=0.0001)),
    "keep_succeeded": seconds,
    "failures": _count,
    "cooldown": _positive_duration,
    "max_cooldown": _positive_duration,
}

_declared: dict[str, Policy] = {}

DEFAULTS = Policy("default")
