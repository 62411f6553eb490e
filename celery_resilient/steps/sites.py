"""Keys for steps that were given none, taken from the source of their call.

Such a key holds no line number, so it survives edits that only move lines or change their layout.
"""

import ast
import linecache
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from celery_resilient.core.text import digest
from celery_resilient.steps import calls, first_keys, spelling

_MOST_NEIGHBOURS = 100
_STARTED = time.time()


class Site(NamedTuple):
    key: str
    saved: str
    """Its module, its digest, and the marks of the step calls in the same function."""
    first_keys: Callable[[], list[str]]

    def known_keys(self) -> Iterator[str]:
        """Its key, and then those that version 0.1 may have stored for it."""
        yield self.key
        yield from self.first_keys()


class Caller(NamedTuple):
    """A call's place in the bytecode."""

    code: CodeType
    offset: int
    namespace: dict[str, Any]
    handling: BaseException | None = None
    """The exception whose `except` or `finally` block the call is in."""

    @classmethod
    def of(cls, frame: FrameType) -> "Caller":
        return cls(frame.f_code, frame.f_lasti, frame.f_globals, sys.exception())

    def site(self) -> Site | None:
        """The call's place in the source. None if that is missing, or is not what this process runs."""
        return _source(self.code.co_filename, self.namespace).site(self.code, self.offset)


class _Source:
    """The calls of one file, as it was when its module was imported."""

    def __init__(self, path: str, namespace: dict[str, Any]) -> None:
        self.spec = namespace.get("__spec__")
        self._module = namespace.get("__name__", "")
        linecache.checkcache(path)
        self._text = "".join(linecache.getlines(path, namespace))
        tree = self._parse()
        self._calls = calls.keyed(tree, spelling.CURRENT)
        self._digests = {digest(call.key) for call in self._calls.values()}
        # A deploy may replace the file under a running worker.
        is_new = Path(path).is_file() and Path(path).stat().st_ctime > _STARTED
        self._compiled = set(_code_within(compile(tree, path, "exec", dont_inherit=True))) if is_new else None
        self.site = cache(self._site)

    def has_call(self, key_digest: str) -> bool:
        return key_digest in self._digests or key_digest in self._first_digests

    def first_keys(self, end: calls.End) -> list[str]:
        return [each[end].key for each in self._first_calls]

    @cached_property
    def _first_calls(self) -> list[dict[calls.End, calls.Call]]:
        tree = self._parse()
        return [calls.keyed(tree, each) for each in first_keys.SPELLINGS]

    @cached_property
    def _first_digests(self) -> set[str]:
        return {digest(call.key) for each in self._first_calls for call in each.values()}

    def _parse(self) -> ast.Module:
        try:
            return ast.parse(self._text)
        except SyntaxError:
            return ast.parse("")

    def _site(self, code: CodeType, offset: int) -> Site | None:
        if self._compiled is not None and code not in self._compiled:
            return None
        _, last_line, _, last_column = next(islice(code.co_positions(), offset // 2, None))
        if (found := self._calls.get(end := (last_line, last_column))) is None:
            return None
        saved = " ".join((self._module, digest(found.key), *sorted(found.neighbours)[:_MOST_NEIGHBOURS]))
        return Site(found.key, saved, partial(self.first_keys, end))


_sources: dict[str, _Source] = {}


def still_written(saved: str) -> bool:
    """Whether the call that saved a step is still in the code."""
    module, call, *_ = saved.split(" ")
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    path = namespace.get("__file__")
    return path is not None and _source(path, namespace).has_call(call)


def was_neighbour(site: Site, saved: str) -> bool:
    """Whether a call was already in the function when another step was saved."""
    marks = saved.split(" ")[2:]
    return any(calls.mark(key) in marks for key in site.known_keys())


def _source(path: str, namespace: dict[str, Any]) -> _Source:
    if path not in _sources or _sources[path].spec is not namespace.get("__spec__"):
        _sources[path] = _Source(path, namespace)
    return _sources[path]


def _code_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_within(constant)
