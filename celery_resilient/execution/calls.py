"""A task's arguments as people may see them, and the secrets among them."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from celery import Task
from celery.utils.saferepr import saferepr

from celery_resilient.masking import SEARCHED, SHOWN, Bounds, Masked, Parameters, mask_arguments, mask_text

CHUNK = "__chunk__"
"""The one keyword argument of a job that runs many calls of its task."""
KEYWORDS = "__keywords__"
"""An item of a chunk is a call's arguments. Keyword arguments from a `retry()` come last, under this key."""

_NO_BRACKETS = str.maketrans("", "", "()[], ")
_START = 8
"""How many of a value's first characters stand for it in a text that may have cut it short."""


class Call(NamedTuple):
    """A task's arguments, and the text that the sender chose to show for them."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    argsrepr: str | None = None
    kwargsrepr: str | None = None
    is_plain: bool = False
    """`for_show` has seen all of the arguments, and found no secret."""

    @property
    def reprs(self) -> dict[str, str | None]:
        """The two texts under the names of their headers."""
        return {"argsrepr": self.argsrepr, "kwargsrepr": self.kwargsrepr}

    @classmethod
    def of_item(cls, item: Sequence[Any]) -> "Call":
        """The call that an item of a chunk stands for."""
        if item and isinstance(item[-1], dict) and KEYWORDS in item[-1]:
            return cls(item[:-1], item[-1][KEYWORDS])
        return cls(item, {})


def for_show(task: Task, call: Call) -> Call:
    """The call with secrets masked in its `argsrepr` and `kwargsrepr`. What the sender hid stays hidden."""
    safe = mask(task, call, SHOWN)
    return Call(
        call.args,
        call.kwargs,
        _masked_repr(task, call.argsrepr, call.args, safe.args, safe.secrets),
        _masked_repr(task, call.kwargsrepr, call.kwargs, safe.kwargs, safe.secrets),
        safe.is_complete and not safe.has_secrets,
    )


def mask(task: Task, call: Call, bounds: Bounds) -> Masked:
    (names, sensitive), of_signature = _parameters(task), partial(_parameters_of_task, task)
    chunk = call.kwargs.get(CHUNK)
    if not (isinstance(chunk, list | tuple) and all(isinstance(item, list | tuple) for item in chunk)):
        return mask_arguments(call.args, call.kwargs, names, sensitive, bounds, of_signature)
    items = [mask_arguments(item, {}, names, sensitive, bounds, of_signature) for item in chunk]
    return Masked(
        tuple(call.args),
        {CHUNK: [item.args for item in items]},
        tuple({secret: None for item in items for secret in item.secrets}),
        any(item.has_secrets for item in items),
        all(item.is_complete for item in items),
    )


def hidden_by_sender(task: Task, call: Call) -> list[str]:
    """The values that the call's own `argsrepr` and `kwargsrepr` leave out."""
    return [*_left_out(task, call.argsrepr, call.args), *_left_out(task, call.kwargsrepr, call.kwargs)]


def _masked_repr(task: Task, text: str | None, values: object, safe: object, secrets: Sequence[str]) -> str:
    if text is None:
        return _repr(task, safe)
    text = str(text)
    if safe is values:
        return mask_text(text, secrets) if secrets or "://" in text else text
    if not (left_out := _left_out(task, text, values)):
        return _repr(task, safe)
    if any(_start_of(secret) in text for secret in secrets if len(secret) > 2):
        # It may quote a secret in part, which no matching would cover.
        return mask_text(_repr(task, safe), left_out)
    return mask_text(text)


def _left_out(task: Task, text: str | None, values: object) -> list[str]:
    """The values that are not in the text, if it lacks any that Celery's own text would have.

    Equality cannot tell Celery's text from the sender's: time zones, tuples and keys change on the way.
    """
    if not (text and values):
        return []
    text, default, most = str(text), _repr(task, values), task.app.amqp.argsrepr_maxsize
    if text.translate(_NO_BRACKETS) == default.translate(_NO_BRACKETS):
        return []
    # Two texts that were cut short may have been cut at different places.
    expected = default[: most // 2] if len(text) > most * 0.9 else default
    every = mask_arguments((values,), {}, ("all",), ("all",), SEARCHED).secrets
    absent = [value for value in every if _start_of(value) not in text]
    return absent if any(_start_of(value) in expected for value in absent) else []


def _start_of(value: str) -> str:
    return value[:_START].replace("'", "\\'")


def _repr(task: Task, values: object) -> str:
    return str(saferepr(values, task.app.amqp.argsrepr_maxsize))


@cache
def _parameters(task: Task) -> Parameters:
    listed = inspect.signature(task.run).parameters.values()
    positional = (each for each in listed if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD))
    names = tuple(f"*{each.name}" if each.kind is each.VAR_POSITIONAL else each.name for each in positional)
    return Parameters(names, getattr(task, "sensitive", ()))


def _parameters_of_task(own: Task, name: str) -> Parameters | None:
    task = own.app.tasks.get(name)
    return None if task is None else _parameters(task)
