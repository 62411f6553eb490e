"""Changes to Celery's tasks and canvas that apply in every process, not only in workers. For 5.6 and 5.7."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from celery import Task, group
from celery.app import autoretry

from celery_resilient.celery import chord_sizes
from celery_resilient.sending import delay


def wrap_argument_check(cls: type[Task], around: Callable[..., None]) -> None:
    """Have `around` check a call's arguments. It is given Celery's check, the arguments and the keywords."""
    if (original := vars(cls).get("__header__") and cls.__header__) is None:
        return

    def check(*args: Any, **kwargs: Any) -> None:
        around(original, args, kwargs)

    # Celery tells from the check's signature and type how to call the task as an errback.
    check.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    cls.__header__ = staticmethod(
        functools.partial(check) if isinstance(original, functools.partial) else check
    )


class PerRequest:
    """Keeps `override_max_retries` on the request.

    Celery keeps it on the task, where it reaches later jobs.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"_{name}"

    def __get__(self, task: Task | None, owner: type | None = None) -> Any:
        return self if task is None else getattr(task.request, self._name)

    def __set__(self, task: Task, value: object) -> None:
        setattr(task.request, self._name, value)

    def __delete__(self, task: Task) -> None:
        delattr(task.request, self._name)


def is_blanket_autoretry(task: Task, errors: tuple[type[BaseException], ...]) -> bool:
    """Whether `retry()` is being called by an `autoretry_for` that names none of the errors itself."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name == "retry":
        frame = frame.f_back
    if frame.f_globals is not vars(autoretry):
        return False
    return not any(issubclass(named, errors) for named in frame.f_locals["autoretry_for"])


def _in_bulk(apply_async: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(apply_async)
    def apply_in_bulk(*args: Any, **kwargs: Any) -> Any:
        with delay.in_bulk(kwargs.get("producer")):
            return apply_async(*args, **kwargs)

    return apply_in_bulk


group.apply_async = _in_bulk(group.apply_async)
chord_sizes.install()
