"""Chunks: each is one job of the task itself, and each of its items is a step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import celery
from celery import Signature, Task, group
from celery.exceptions import Ignore

from celery_resilient.errors import StepError
from celery_resilient.execution import describe, eager
from celery_resilient.execution.calls import CHUNK, KEYWORDS, Call
from celery_resilient.execution.context import JobContext, current
from celery_resilient.steps import entering
from celery_resilient.steps.entering import MOST_STEPS

Method = Callable[..., Any]


class _Place(NamedTuple):
    context: JobContext
    offset: int


_place: ContextVar[_Place | None] = ContextVar("place", default=None)


@Signature.register_type(name="resilient_chunks")
class Chunks(celery.chunks):
    def __init__(self, task: Any, it: Iterable[Sequence[Any]], n: int, **options: Any) -> None:
        if isinstance(n, bool) or not isinstance(n, int) or not 1 <= n <= MOST_STEPS:
            raise ValueError(f"a chunk has 1 to {MOST_STEPS:,} items, not {n!r}")
        super().__init__(task, it, n, **options)
        self["subtask_type"] = "resilient_chunks"

    def group(self) -> group:
        task, items = self.app.tasks[self.kwargs["task"]["task"]], map(_arguments, self.kwargs["it"])
        parts = iter(lambda: list(islice(items, self.kwargs["n"])), [])
        return group([task.si(**{CHUNK: part}).set(**self.options) for part in parts], app=self.app)

    def apply(self, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        return self.group().apply(**options)


def check_arguments(check: Method, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Apply Celery's check of a call's arguments to each item of a chunk."""
    for call in map(Call.of_item, kwargs[CHUNK]) if CHUNK in kwargs else [Call(args, kwargs)]:
        check(*call.args, **call.kwargs)


def item_by_item(call: Method) -> Method:
    """Wrap a task's `__call__`, so that its bases see one ordinary call for each item."""

    def call_items(task: Task, /, *args: Any, **kwargs: Any) -> Any:
        if CHUNK not in kwargs or (context := current.get()) is None:
            return call(task, *args, **kwargs)

        def every_item() -> list[Any]:
            return [_item(_Place(context, index), item, call) for index, item in enumerate(kwargs[CHUNK])]

        return every_item() if context.waits else eager.keeping_steps(context, every_item)

    return call_items


def retried(task: Task, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments for a `retry()`. Within a chunk, new ones replace only its own item."""
    if (place := _within(task)) is None:
        return args, kwargs
    items = list(place.context.call.kwargs[CHUNK])
    was = Call.of_item(items[place.offset])
    args, kwargs = was.args if args is None else args, was.kwargs if kwargs is None else kwargs
    items[place.offset] = [*args, {KEYWORDS: kwargs}] if kwargs else list(args)
    return (), {CHUNK: items}


def refuse_within(task: Task, why: str) -> None:
    if _within(task):
        raise StepError(why)


def _item(place: _Place, item: Sequence[Any], call: Method) -> Any:
    context, arguments = place.context, Call.of_item(item)
    request = context.request

    def perform(failures: int) -> Any:
        request.retries = failures + context.job.progress.retries
        # The request is the item's, for `retry()`, `autoretry_for` and bases that read it.
        context.task.request_stack.push(
            type(request)(vars(request), args=arguments.args, kwargs=arguments.kwargs)
        )
        try:
            value = call(context.task, *arguments.args, **arguments.kwargs)
        except Ignore:
            value = None
        finally:
            context.task.request_stack.pop()
        if not context.attempt.asked:
            context.job.progress = replace(context.job.progress, retries=0)
        return None if request.ignore_result and not (request.chord or request.chain) else value

    # Its pause and its breaker are its own partition's, and so is the letter if it fails.
    context.job.labels = context.job.labels._replace(partition=describe.partition_of(context.task, arguments))
    token = _place.set(place)
    try:
        return entering.item(context, f"item {place.offset + 1}", perform)
    finally:
        _place.reset(token)


def _within(task: Task) -> _Place | None:
    place = _place.get()
    return place if place and place.context is current.get() and place.context.task is task else None


def _arguments(item: object) -> list[Any]:
    if not isinstance(item, Iterable) or isinstance(item, str | bytes | Mapping):
        raise TypeError(f"each item of chunks() is one call's arguments: write ({item!r},), or zip(items)")
    return list(item)
