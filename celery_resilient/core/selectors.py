"""Task options that pick a value from a call: a function of the arguments, or parameter names."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from typing import Any

from celery import Task

from celery_resilient.core.text import label

Selector = Callable[..., object] | str | tuple[str, ...]


def check(cls: type[Task], option: str, selector: object) -> None:
    """Raise if `selector` has the wrong type, or names a parameter that the task's function lacks."""
    if selector is None or callable(selector):
        return
    names = _names(selector) if isinstance(selector, str | tuple | list) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"`{option}` of {cls.__name__} must be a function of the arguments, a parameter's name "
            f"or a tuple of names, not {selector!r}"
        )
    if cls.run is Task.run:  # A base class, whose tasks are checked in their turn.
        return
    parameters = list(inspect.signature(cls.run).parameters.values())
    if inspect.isfunction(inspect.getattr_static(cls, "run")):
        del parameters[:1]  # self
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return
    known = [each.name for each in parameters]
    for name in names:
        if name not in known:
            near = "".join(f" Did you mean {each!r}?" for each in get_close_matches(name.lower(), known, 1))
            raise ValueError(
                f"`{option}` of {cls.__name__} names {name!r}, which is not one of its parameters "
                f"({', '.join(known) or 'it has none'}).{near}"
            )


def value(task: Task, selector: Selector, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    """What `selector` picks from a call. A function may take `self` first. Several names give a tuple."""
    if callable(selector):
        is_method = inspect.isfunction(selector) and selector.__code__.co_varnames[:1] == ("self",)
        return selector(task, *args, **kwargs) if is_method else selector(*args, **kwargs)
    given = by_name(task, args, kwargs)
    values = tuple(given[name] for name in _names(selector))
    return values if len(values) > 1 else values[0]


def text(task: Task, selector: Selector, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """The picked value as a label, or None for None. The values of several names are joined by colons."""
    picked = value(task, selector, args, kwargs)
    if isinstance(picked, tuple) and not callable(selector):
        picked = ":".join(str(each).strip().replace("\\", "\\\\").replace(":", "\\:") for each in picked)
    return None if picked is None else label(str(picked).strip())


def by_name(task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by parameter name, with the defaults, however they were passed."""
    signature = _signature(task)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    given = dict(bound.arguments)
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            given |= given.pop(name)
    return given


@cache
def _signature(task: Task) -> inspect.Signature:
    return inspect.signature(task.run)


def _names(selector: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(selector.replace(",", " ").split() if isinstance(selector, str) else selector)
