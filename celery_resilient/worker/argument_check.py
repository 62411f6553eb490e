"""The check that Celery makes of a call's arguments before it sends them."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import Task


def wrap(cls: type[Task], around: Callable[..., None]) -> None:
    """Have `around` make the check. It is given Celery's own, the arguments and the keyword arguments."""
    if (celerys := vars(cls).get("__header__") and cls.__header__) is None:
        return

    def check(*args: Any, **kwargs: Any) -> None:
        around(celerys, args, kwargs)

    # Celery tells from the check's signature and type how to call the task as an errback.
    check.__signature__ = inspect.signature(celerys)  # type: ignore[attr-defined]
    cls.__header__ = staticmethod(partial(check) if isinstance(celerys, partial) else check)
