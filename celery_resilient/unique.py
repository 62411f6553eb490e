"""The values of a task's `unique` option, and the key that they give a call."""

import hashlib
import json
import time
from collections.abc import Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from celery import Task
from kombu.utils.json import JSONEncoder

from celery_resilient.core import selectors
from celery_resilient.core.durations import Duration, seconds
from celery_resilient.core.message import Message
from celery_resilient.core.records import Uniqueness
from celery_resilient.core.selectors import Selector

NEVER_DROPPED = "resilient_never_dropped"
"""The header of a call that other jobs wait for, where the rest of its message does not show that."""

_WAITS_IN_MAX_WAIT = 10


@dataclass(frozen=True)
class Unique:
    """Drop a call while an equal one is unfinished, or succeeded within `remember`.

    `by` picks what makes two calls equal: by default, all their arguments. With `until="started"` a call is
    dropped only while an equal one waits, and one more may wait behind the one that runs.
    """

    by: Selector | None = None
    _: KW_ONLY
    remember: Duration = 0
    until: Literal["finished", "started"] = "finished"

    def __post_init__(self) -> None:
        until = str(self.until).strip().lower()
        if until not in ("finished", "started"):
            raise ValueError(f"until must be 'finished' or 'started', not {self.until!r}")
        if seconds(self.remember, "remember") and until == "started":
            raise ValueError("remember cannot go with until='started', which forgets a job when it starts")
        object.__setattr__(self, "until", until)


@dataclass(frozen=True)
class Debounce:
    """Run `wait` after the last of a burst of equal calls, with the last one's arguments.

    `by` is as for `Unique`. The job runs at most `max_wait` after the first call, by default ten waits.
    """

    wait: Duration
    by: Selector | None = None
    max_wait: Duration | None = None

    def __post_init__(self) -> None:
        wait = seconds(self.wait, "wait")
        if self.max_wait is None:
            object.__setattr__(self, "max_wait", _WAITS_IN_MAX_WAIT * wait)
        if seconds(self.max_wait, "max_wait") < wait:
            raise ValueError(f"max_wait ({self.max_wait}) must be at least wait ({self.wait})")


def check(cls: type[Task]) -> None:
    """Raise if the task's `unique` is not one of its values, or names a parameter that the task lacks."""
    option = cls.unique
    if not isinstance(option, Unique | Debounce | bool | None):
        hint = f" Did you mean Unique(by={option!r})?" if isinstance(option, str | tuple | list) else ""
        raise TypeError(
            f"`unique` of {cls.__name__} must be True, Unique(...) or Debounce(...), not {option!r}.{hint}"
        )
    selectors.check(cls, "by", getattr(option, "by", None))


def of_call(
    app_name: str, task: Task, message: Message, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Uniqueness | None:
    """The key and the rule for a call, or None for a part of a canvas. It raises what `by` raises."""
    if _is_awaited(message):
        return None
    option = Unique() if task.unique is True else task.unique
    try:
        if option.by is None:
            picked: object = selectors.by_name(task, args, kwargs)
        else:
            picked = selectors.value(task, option.by, args, kwargs)
        text = _canonical([app_name, task.name, picked])
    except Exception as error:
        error.add_note(f"It was raised by `unique` of {task.name}, which compares calls as JSON.")
        raise
    key = hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
    if isinstance(option, Debounce):
        wait, max_wait = seconds(option.wait, "wait"), seconds(option.max_wait, "max_wait")
        return Uniqueness(key, time.time(), until_started=True, wait=wait, max_wait=max_wait)
    return Uniqueness(key, time.time(), option.until == "started", seconds(option.remember, "remember"))


def _is_awaited(message: Message) -> bool:
    if message.headers.get(NEVER_DROPPED) or message.headers.get("group"):
        return True
    canvas = message.decode()[2]
    # The last link of a chain has an empty list.
    return canvas.get("chain") is not None or any(map(canvas.get, ("callbacks", "errbacks", "chord")))


def _canonical(value: object) -> str:
    """JSON that is the same for equal values, in whatever order their dicts and sets were filled."""
    if isinstance(value, Mapping):
        return f"({','.join(sorted(map(_canonical, value.items())))})"
    if isinstance(value, Set):
        return f"{{{','.join(sorted(map(_canonical, value)))}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_canonical, value))}]"
    return json.dumps(value, cls=JSONEncoder)
