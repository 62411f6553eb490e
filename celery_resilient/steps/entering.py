"""Reaching a step: its key, the rules on where it may stand, and its checkpoint."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from itertools import count, islice
from typing import Any

from celery_resilient.core.checkpoints import Checkpoint, StepStatus
from celery_resilient.core.text import label
from celery_resilient.errors import StepError, TransientError
from celery_resilient.execution import timeouts
from celery_resilient.execution.context import JobContext, Suspend, current, current_step
from celery_resilient.steps import cancelling, deploys, hidden_keys, sites
from celery_resilient.steps.engine import Item, Step

MOST_STEPS = 100_000
NO_KEY = "(no key)"

_item: ContextVar[tuple[JobContext, str] | None] = ContextVar("item", default=None)
"""The item of a chunk that is running, which is the one kind of step that may have steps within it."""


@contextmanager
def reaching(kind: str, key: str | None, caller: sites.Caller, *, atomic: bool = False) -> Iterator[Step]:
    site = caller.site()
    name, context = key or (site.key if site else ""), current.get()
    if context is None or not context.task.follows_policy:
        raise StepError(f"step {name or NO_KEY!r} is outside a ResilientTask, so no job can save it")
    if not name:
        raise TransientError("a step has no key, and its source is missing or has changed: give it a key")
    if in_a_step():
        raise StepError(f"step {name!r} is inside step {current_step.get()!r}: steps cannot be nested")
    scope = current_step.get()
    if site and not key:
        name = deploys.key_of(context, site, scope)
    name = label(f"{scope}/{name}" if scope else name)
    if key and (stored := hidden_keys.stored_form(context, key, scope, caller)) != name:
        context.hidden_keys[name], context.given_keys[stored], name = stored, name, stored
    with _inside(context, name, atomic=atomic):
        fresh = Checkpoint(name, kind, 0, site.saved if site else "", context.now())
        step = Step(context, deploys.checkpoint_for(context, fresh, caller, scope))
        with cancelling.checked(step, caller.handling):
            yield step


def item(context: JobContext, key: str, perform: Callable[[int], Any]) -> Any:
    """Run one item of a chunk as a step. `perform` is given the number of its failed attempts."""
    token = _item.set((context, key))
    try:
        with _inside(context, key, atomic=False):
            step = Item(context, context.checkpoints.get(key) or Checkpoint(key, "run", 0, "", context.now()))
            # An item that has steps of its own gets `Cancelled` from one of those, so that it can compensate.
            has_steps = step.checkpoint.status is StepStatus.OPEN and any(
                saved.startswith(f"{key}/") for saved in islice(reversed(context.checkpoints), 2)
            )
            with nullcontext() if has_steps else cancelling.checked(step, None):
                return step.call(lambda: perform(step.checkpoint.failures), None, atomic=False)
    finally:
        _item.reset(token)


def unused_key(name: str) -> str:
    """`name`, with a number from its second use in this run on."""
    context, scope = current.get(), current_step.get()
    if context is None:
        return name
    seen = context.attempt.steps
    keys = (f"{name} ({number})" if number > 1 else name for number in count(1))
    return next(
        key for key in keys if context.stored_key(label(f"{scope}/{key}" if scope else key)) not in seen
    )


def in_a_step() -> bool:
    outer = current_step.get()
    return outer is not None and _item.get() != (current.get(), outer)


@contextmanager
def _inside(context: JobContext, name: str, *, atomic: bool) -> Iterator[None]:
    """The job's own time limit stands still meanwhile, since each step has its own."""
    _admit(context, name, atomic=atomic)
    limit = timeouts.current.get()
    with limit.paused() if limit else nullcontext():
        inside, unlimited = current_step.set(name), timeouts.current.set(None)
        try:
            yield
        finally:
            timeouts.current.reset(unlimited)
            current_step.reset(inside)


def _admit(context: JobContext, name: str, *, atomic: bool) -> None:
    if context.attempt.stopped:
        raise Suspend(context.attempt.stopped.record.why)
    if name in context.attempt.steps:
        raise StepError(
            f"step {name!r} is reached twice in one run. Give each its own key, as in "
            'step.run(f"send-{item.id}", lambda: send(item))'
        )
    if len(context.attempt.steps) >= MOST_STEPS:
        raise StepError(f"step {name!r} is past the limit of {MOST_STEPS:,} steps a job: split the job")
    context.before_step(name, atomic=atomic)
    if not atomic and context.open_transactions():
        raise StepError(
            f"step {name!r} is inside an open transaction, whose rollback could not undo it: "
            "move it out of the transaction, or use step.run(..., atomic=True)"
        )
    context.attempt.steps.add(name)
