"""The calls in a source file that may be steps, and the key that each would have."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from celery_resilient.core.text import digest, label

_METHODS = frozenset(
    prefix + name for name in ("run", "delay", "poll", "wait_for", "call", "map") for prefix in ("", "a")
)
_SUBJECTS = ("fn", "duration", "predicate")
_Scope = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

End = tuple[int | None, int | None]
"""The line and column at which a call ends."""


class Spelling(NamedTuple):
    """A way of turning code into keys."""

    key: Callable[[str, str, ast.expr], str]
    """From the name of the function around the call, the name that is called, and the call's subject."""
    code: Callable[[ast.AST], str]
    """Text that stands for a node."""


class Call(NamedTuple):
    key: str
    neighbours: frozenset[str]
    """The marks of the step calls in the same function."""


def mark(key: str) -> str:
    return digest(key)[:6]


def keyed(tree: ast.Module, spelling: Spelling) -> dict[End, Call]:
    found: dict[End, Call] = {}
    for name, scope, calls in _scopes(tree, ""):
        keys = list(zip(_keys(name, scope, calls, spelling), calls, strict=True))
        marks = frozenset(mark(key) for key, call in keys if _looks_like_step(call))
        found |= {(call.end_lineno, call.end_col_offset): Call(key, marks) for key, call in keys}
    return found


def _scopes(scope: ast.AST, name: str) -> Iterator[tuple[str, ast.AST, list[ast.Call]]]:
    calls, unvisited = [], list(ast.iter_child_nodes(scope))
    while unvisited:
        node = unvisited.pop()
        if isinstance(node, _Scope):
            yield from _scopes(node, f"{name}.{node.name}".lstrip("."))
            continue
        unvisited += ast.iter_child_nodes(node)
        if isinstance(node, ast.Call) and _subject(node):
            calls.append(node)
    yield name, scope, sorted(calls, key=lambda call: (call.lineno, call.col_offset))


def _keys(name: str, scope: ast.AST, calls: list[ast.Call], spelling: Spelling) -> Iterator[str]:
    """Twins are told apart by their order, so any edit between the first and the last renames them all."""
    texts = [spelling.key(name, _callee(call), _subject(call) or call) for call in calls]
    alike = defaultdict(list)
    for text, call in zip(texts, calls, strict=True):
        alike[text].append(call)
    for text, call in zip(texts, calls, strict=True):
        twins = alike[text]
        if len(twins) > 1 and _looks_like_step(call):
            yield label(f"{text} ({twins.index(call) + 1} of {len(twins)}, {_span(scope, twins, spelling)})")
        else:
            yield label(text if len(twins) == 1 else f"{text} ({twins.index(call) + 1} of {len(twins)})")


def _span(scope: ast.AST, calls: list[ast.Call], spelling: Spelling) -> str:
    """A mark of the simple statements from the first call to the last."""
    first, last = calls[0].lineno, calls[-1].lineno
    simple = (node for node in ast.walk(scope) if isinstance(node, ast.stmt) and not hasattr(node, "body"))
    within = [node for node in simple if node.lineno <= last and (node.end_lineno or 0) >= first]
    return mark("\n".join(map(spelling.code, sorted(within, key=lambda node: node.lineno))))


def _subject(call: ast.Call) -> ast.expr | None:
    """What the step does. Its policy and other options may be tuned without renaming it."""
    return next(iter([*call.args, *(each.value for each in call.keywords if each.arg in _SUBJECTS)]), None)


def _callee(call: ast.Call) -> str:
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "call")
    return name.removeprefix("a") if name in _METHODS else name


def _looks_like_step(call: ast.Call) -> bool:
    return _callee(call) in _METHODS
