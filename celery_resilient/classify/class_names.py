"""Match classes by dotted name, without importing anything."""

import sys
from collections.abc import Sequence
from functools import lru_cache


def class_name(cls: type) -> str:
    """Return the dotted name that matches `cls` in `retry_on` and `fail_on`; a builtin's is bare."""
    return cls.__qualname__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__qualname__}"


@lru_cache(maxsize=1024)
def dotted_names(cls: type) -> tuple[str, ...]:
    """Return the class's name in its module and in each package above, where it may be re-exported."""
    parts = str(cls.__module__).split(".")
    packages = (".".join(parts[:end]) for end in range(len(parts), 0, -1))
    return (class_name(cls), *(f"{package}.{cls.__qualname__}" for package in packages))


def nearest(cls: type, names: Sequence[str]) -> tuple[int, str] | None:
    """Return `(distance, name)` for the name that matches `cls` or its nearest base class."""
    matches = ((distance, name) for name in names if (distance := _distance(cls, name)) is not None)
    return min(matches, default=None)


def _distance(cls: type, name: str) -> int | None:
    loaded = _already_loaded(name)
    for distance, base in enumerate(cls.__mro__):
        known_as = dotted_names(base)
        if base is loaded or name == known_as[0] or (loaded is None and name in known_as):
            return distance
    return None


def _already_loaded(name: str) -> type | None:
    """Return the loaded class that a name refers to, so that aliases such as `socket.timeout` match too."""
    module, _, attribute = name.rpartition(".")
    # Not getattr: a module's own __getattr__ may import.
    value = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
    return value if isinstance(value, type) else None
