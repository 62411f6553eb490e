"""A job's masked arguments under the names of its task's parameters. No payload is read."""

import ast
import inspect
import re
from contextlib import suppress

from celery_resilient.core import encryption
from django_celery_resilient.models import Job
from django_celery_resilient.registry import loaded_app


def by_name(job: Job) -> str:
    """One `name=value` a line, in place of `(1,) {}`.

    A text that was cut short or that the sender wrote is returned as it is. If this process does not
    have the task, positional arguments have no names.
    """
    text = encryption.readable(job.arguments)
    if (call := _split(text)) is None:
        return text
    args, kwargs = call
    names = _positional_names(job.task_name)
    named = [*zip(names, args, strict=False), *kwargs.items()]
    lines = [f"{name}={value}" for name, value in named]
    lines[len(names) : len(names)] = args[len(names) :]
    return "\n".join(lines) or "()"


def _split(text: str) -> tuple[list[str], dict[str, str]] | None:
    """Each argument's own text. The stored text is parsed, and never evaluated."""
    for boundary in re.finditer(r"(?<=[)\]]) (?=\{)", text):
        source = f"{text[: boundary.start()]}, {text[boundary.end() :]}"
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            match ast.parse(source, mode="eval").body:
                case ast.Tuple([ast.Tuple(args) | ast.List(args), ast.Dict(keys, values)]):
                    names = [str(key.value) for key in keys if isinstance(key, ast.Constant)]
                    return _texts(source, args), dict(zip(names, _texts(source, values), strict=True))
    return None


def _texts(source: str, nodes: list[ast.expr]) -> list[str]:
    return [ast.get_source_segment(source, node) or "" for node in nodes]


def _positional_names(task_name: str) -> list[str]:
    try:
        parameters = inspect.signature(loaded_app().tasks[task_name].run).parameters.values()
    except Exception:  # The task is unknown here, or the deploy that killed the job broke its module too.
        return []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
