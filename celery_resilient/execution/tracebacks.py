"""Tracebacks that start at the task's own code."""

import sys
import threading
import traceback
from types import TracebackType
from typing import cast

_PLUMBING = ("celery_resilient.", "celery.app.", "asyncio.")
_CAUSED = "\nThe above exception was the direct cause of the following exception:\n\n"
_DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
_MOST_STACKS = 200

_stacks: dict[object, str] = {}


def trim(error: BaseException, *, keep_last: bool = False) -> None:
    """Drop the frames that only lead up to the body, each of which would be formatted several times."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        if keep_last and not entry.tb_next:
            break
        entry = entry.tb_next
    error.__traceback__ = entry


def formatted(error: BaseException) -> str:
    """What `traceback.format_exception` gives. An outage repeats one stack, so that part is remembered."""
    parts: list[str] = []
    seen = {id(error)}
    while not isinstance(error, BaseExceptionGroup):
        parts += ["".join(traceback.format_exception_only(error)), _stack(error.__traceback__)]
        caused = error.__cause__ is not None
        earlier = error.__cause__ if caused or error.__suppress_context__ else error.__context__
        if earlier is None or id(earlier) in seen:
            return "".join(reversed(parts))
        parts.append(_CAUSED if caused else _DURING)
        seen.add(id(error := earlier))
    return "".join([*traceback.format_exception(error), *reversed(parts)])


def of_threads(threads: list[threading.Thread]) -> str:
    """Where each of the threads is now."""
    frames = sys._current_frames()
    return "".join(
        f"Thread {thread.name!r} (most recent call last):\n" + "".join(traceback.format_stack(frame))
        for thread in threads
        if (frame := frames.get(thread.ident or 0))
    )


def _stack(first: TracebackType | None) -> str:
    if first is None:
        return ""
    places, entry = [], cast("TracebackType | None", first)
    while entry:
        places.append((entry.tb_frame.f_code.co_filename, entry.tb_frame.f_code, entry.tb_lasti))
        entry = entry.tb_next
    key = tuple(places)
    if (text := _stacks.get(key)) is None:
        if len(_stacks) >= _MOST_STACKS:
            _stacks.clear()
        text = _stacks[key] = "Traceback (most recent call last):\n" + "".join(traceback.format_tb(first))
    return text
