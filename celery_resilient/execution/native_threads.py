"""The operating system's threads, locks and sockets, even where gevent has replaced Python's with its own."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def start(function: Callable[[], object]) -> None:
    """Run the function in a thread that no busy greenlet can starve."""
    _unpatched("_thread", "start_new_thread")(function, ())


def lock() -> Any:
    return _unpatched("_thread", "allocate_lock")()


def sleep(seconds: float) -> None:
    _unpatched("time", "sleep")(seconds)


def socket(fileno: int) -> Any:
    return _unpatched("socket", "socket")(fileno=fileno)


def _unpatched(module: str, name: str) -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module, name) if monkey else getattr(import_module(module), name)
