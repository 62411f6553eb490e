"""The size of a chord of tracked tasks, carried in its members' messages, where no backend can lose it.

Each member's message holds a copy of the chord's body. The size is one more key of that copy, which Celery
passes along and leaves out of the body's own message. This wraps `group._apply_tasks` of 5.6 and 5.7.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from celery import Celery, Signature, group
from celery.canvas import _chain, _chord, maybe_signature
from celery.result import GroupResult
from celery.utils.functional import _regen

_KEY = "resilient_sizes"

Prepared = tuple[Signature, Any, str]
"""A member as Celery is about to send it, with its result and its group's id."""


class Size(NamedTuple):
    members: int = 0
    """Zero in all messages but the last, if the header is a generator."""
    is_nested: bool = False
    """A member ends in a group, so the body gets nested lists, whose shape only the backend knows."""


def size_of(body: Mapping[str, Any], group_id: str) -> Size | None:
    """The size that a chord's body carries.

    None if the chord has a plain member, or was sent by a process without this package.
    """
    carried = body.get(_KEY, {}).get(group_id)
    return Size(*carried) if carried else None


def last_tasks(signature: Mapping[str, Any], app: Celery) -> list[Signature]:
    """The tasks that return to a chord when the signature is one of its members."""
    canvas = maybe_signature(signature, app=app)
    if isinstance(canvas, group):
        return [last for each in canvas.tasks for last in last_tasks(each, app)]
    if isinstance(canvas, _chain):
        return next(filter(None, (last_tasks(each, app) for each in reversed(canvas.tasks))), [])
    if isinstance(canvas, _chord):
        return last_tasks(canvas.body, app) if canvas.body else []
    return [canvas]


def _measured(members: Iterable[Prepared], body: Signature, app: Celery) -> Iterator[Prepared]:
    """Pass the members on, and note the size in the body. Celery reads one member ahead of what it sends."""
    # A group at the end of a member has the same body, which by then has the size of the whole chord.
    sizes, size, group_id, are_tracked = dict(body.get(_KEY, {})), Size(), "", True
    for member in members:
        signature, result, group_id = member
        lasts = last_tasks(signature, app)
        size = Size(size.members + len(lasts), size.is_nested or isinstance(result, GroupResult))
        # A task that this process lacks may well be tracked.
        known = (app.tasks[last.task] for last in lasts if last.task in app.tasks)
        are_tracked = are_tracked and all(getattr(task, "is_tracked", False) for task in known)
        _note(body, {group_id: list(Size())} | sizes if are_tracked else sizes)
        yield member
    if are_tracked and size.members:
        _note(body, {group_id: list(size)} | sizes)


def _note(body: Signature, sizes: dict[str, Any]) -> None:
    body.pop(_KEY, None)
    if sizes:
        body[_KEY] = sizes


def _with_size(apply_tasks: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(apply_tasks)
    def apply_with_size(header: group, members: Iterable[Prepared], *args: Any, **options: Any) -> Any:
        if options.get("chord"):
            options["chord"] = body = maybe_signature(dict(options["chord"]), app=header.app)
            members = _measured(members, body, header.app)
            members = members if isinstance(header.tasks, _regen) else list(members)
        return apply_tasks(header, members, *args, **options)

    return apply_with_size


def install() -> None:
    group._apply_tasks = _with_size(group._apply_tasks)
