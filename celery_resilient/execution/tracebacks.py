"""Tracebacks that start at the task's own code."""

import sys
import threading
import traceback
from collections.abc import Iterator
from functools import lru_cache
from types import TracebackType
from typing import cast

from billiard.einfo import RemoteTraceback

from celery_resilient.classify import class_name

_PLUMBING = ("celery_resilient.", "celery.app.", "asyncio.")
_CAUSED = "\nThe above exception was the direct cause of the following exception:\n\n"
_DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
_MEMBER = "\nOne of the errors in that group:\n\n"
_LIBRARY_PATHS = ("-packages/", "/lib/python3", "/celery_resilient/", "/django_celery_resilient/")
_MOST_STACKS, _MOST_MEMBERS = 200, 15

_stacks: dict[object, str] = {}


class Stack(RemoteTraceback):
    """Stands as the cause of an error, to show where another process was. Its text holds frames only."""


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
    for each, link in _chain(error, {id(error)}):
        if isinstance(each, BaseExceptionGroup):
            parts.append("".join(traceback.format_exception(each)))
            break
        parts += ["".join(traceback.format_exception_only(each)), _stack(each.__traceback__), link]
    return "".join(reversed(parts))


def without_messages(error: BaseException) -> str:
    """Like `formatted`, with only the type of each error: no message and no notes."""
    return "".join(reversed(list(_frames_and_types(error, {id(error)}))))


def _frames_and_types(error: BaseException, seen: set[int]) -> Iterator[str]:
    """The parts of the text, from last to first."""
    for each, link in _chain(error, seen):
        members = each.exceptions[:_MOST_MEMBERS] if isinstance(each, BaseExceptionGroup) else ()
        for member in reversed(members):
            yield from _frames_and_types(member, seen)
            yield _MEMBER
        yield f"{each}\n" if isinstance(each, Stack) else f"{class_name(type(each))}\n"
        yield _stack(each.__traceback__)
        yield link


def _chain(error: BaseException, seen: set[int]) -> Iterator[tuple[BaseException, str]]:
    """The error and those that led to it, each with the line that links it to the one before it in time."""
    while True:
        caused = error.__cause__ is not None
        earlier = error.__cause__ if caused or error.__suppress_context__ else error.__context__
        if earlier is None or id(earlier) in seen:
            yield error, ""
            return
        yield error, _CAUSED if caused else _DURING
        seen.add(id(error := earlier))


@lru_cache(maxsize=4096)
def is_library(path: str) -> bool:
    """Whether a frame in this file is a library's, ours included, rather than the project's own."""
    return path.startswith("<") or any(part in path for part in _LIBRARY_PATHS)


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
