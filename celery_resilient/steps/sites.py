"""Keys for steps that were given none, taken from the source of their call.

Such a key holds no line number, so it survives edits that only move lines or change their layout.
"""

import ast
import linecache
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from celery_resilient.core.text import digest, label
from celery_resilient.masking import mask_text

_MOST_NEIGHBOURS = 100
_STARTED = time.time()
_METHODS = frozenset(("run", "delay", "poll", "arun", "adelay", "apoll"))
_SUBJECTS = ("fn", "duration", "predicate")
_Scope = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class Site(NamedTuple):
    key: str
    saved: str
    """Its module, its digest, and the marks of the step calls in the same function."""


class Caller(NamedTuple):
    """A call's place in the bytecode."""

    code: CodeType
    offset: int
    namespace: dict[str, Any]

    @classmethod
    def of(cls, frame: FrameType) -> "Caller":
        return cls(frame.f_code, frame.f_lasti, frame.f_globals)

    def site(self) -> Site | None:
        """None if the source is missing, or is no longer what this process runs."""
        return _source(self.code.co_filename, self.namespace).site(self.code, self.offset)


class _Source:
    """The calls of one file, as it was when its module was imported."""

    def __init__(self, path: str, namespace: dict[str, Any]) -> None:
        self.spec = namespace.get("__spec__")
        self._module = namespace.get("__name__", "")
        linecache.checkcache(path)
        try:
            tree = ast.parse("".join(linecache.getlines(path, namespace)))
        except SyntaxError:
            tree = ast.parse("")
        self.calls = _calls(tree)
        self.digests = {digest(key) for key, _ in self.calls.values()}
        # A deploy may replace the file under a running worker.
        is_new = Path(path).is_file() and Path(path).stat().st_ctime > _STARTED
        self._compiled = set(_code_within(compile(tree, path, "exec", dont_inherit=True))) if is_new else None
        self.site = cache(self._site)

    def _site(self, code: CodeType, offset: int) -> Site | None:
        if self._compiled is not None and code not in self._compiled:
            return None
        _, last_line, _, last_column = next(islice(code.co_positions(), offset // 2, None))
        found = self.calls.get((last_line, last_column))
        if found is None:
            return None
        key, neighbours = found
        return Site(key, " ".join((self._module, digest(key), *sorted(neighbours)[:_MOST_NEIGHBOURS])))


_sources: dict[str, _Source] = {}


def mark(key: str) -> str:
    return digest(key)[:6]


def still_written(site: str) -> bool:
    """Whether the call that saved a step is still in the code."""
    module, call, *_ = site.split(" ")
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    path = namespace.get("__file__")
    return path is not None and call in _source(path, namespace).digests


def was_neighbour(key: str, site: str) -> bool:
    """Whether a call was already in the function when the step of `site` was saved."""
    return mark(key) in site.split(" ")[2:]


def _source(path: str, namespace: dict[str, Any]) -> _Source:
    if path not in _sources or _sources[path].spec is not namespace.get("__spec__"):
        _sources[path] = _Source(path, namespace)
    return _sources[path]


def _code_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_within(constant)


def _calls(tree: ast.Module) -> dict[tuple[Any, Any], tuple[str, frozenset[str]]]:
    """Each call's key and the marks of its neighbours, by where the call ends."""
    found: dict[tuple[Any, Any], tuple[str, frozenset[str]]] = {}
    for name, scope, calls in _scopes(tree, ""):
        keys = list(_keys(name, scope, calls))
        marks = frozenset(mark(key) for key, call in zip(keys, calls, strict=True) if _looks_like_step(call))
        found |= {
            (call.end_lineno, call.end_col_offset): (key, marks)
            for key, call in zip(keys, calls, strict=True)
        }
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


def _keys(name: str, scope: ast.AST, calls: list[ast.Call]) -> Iterator[str]:
    """Twins are told apart by their order, so any edit between the first and the last renames them all."""
    texts, alike = [_text(name, call) for call in calls], defaultdict(list)
    for text, call in zip(texts, calls, strict=True):
        alike[text].append(call)
    for text, call in zip(texts, calls, strict=True):
        twins = alike[text]
        if len(twins) > 1 and _looks_like_step(call):
            yield label(f"{text} ({twins.index(call) + 1} of {len(twins)}, {_span(scope, twins)})")
        else:
            yield label(text if len(twins) == 1 else f"{text} ({twins.index(call) + 1} of {len(twins)})")


def _text(name: str, call: ast.Call) -> str:
    subject = ast.unparse(_subject(call) or call).removeprefix("lambda: ")
    return mask_text(f"{name}: {_callee(call)} {subject}")


def _span(scope: ast.AST, calls: list[ast.Call]) -> str:
    """A mark of the simple statements from the first call to the last."""
    first, last = calls[0].lineno, calls[-1].lineno
    simple = (node for node in ast.walk(scope) if isinstance(node, ast.stmt) and not hasattr(node, "body"))
    within = [node for node in simple if node.lineno <= last and (node.end_lineno or 0) >= first]
    return mark("\n".join(map(ast.unparse, sorted(within, key=lambda node: node.lineno))))


def _subject(call: ast.Call) -> ast.expr | None:
    """What the step does. Its policy and other options may be tuned without renaming it."""
    return next(iter([*call.args, *(each.value for each in call.keywords if each.arg in _SUBJECTS)]), None)


def _callee(call: ast.Call) -> str:
    name = call.func.attr if isinstance(call.func, ast.Attribute) else ast.unparse(call.func)
    return name.removeprefix("a") if name in _METHODS else name


def _looks_like_step(call: ast.Call) -> bool:
    return _callee(call) in _METHODS
