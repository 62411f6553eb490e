"""The one source of the time, so that tests can replace it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_sources: list[Callable[[], float]] = [time.time]


def now() -> float:
    """Seconds since the epoch."""
    return _sources[-1]()


@contextmanager
def replaced(source: Callable[[], float]) -> Iterator[None]:
    """Read the time from `source` until the block ends."""
    _sources.append(source)
    try:
        yield
    finally:
        _sources.remove(source)
