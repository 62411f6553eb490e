"""Durations: seconds or `timedelta` coming in, plain words going out."""

from datetime import timedelta

Duration = float | timedelta

LONGEST = timedelta(days=36500).total_seconds()


def seconds(value: object, name: str) -> float:
    """Return a duration as seconds, or raise a `ValueError` that names the parameter."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"{name} must be seconds or a timedelta, not {value!r}")
    if not 0 <= value <= LONGEST:
        raise ValueError(f"{name} must be between 0 seconds and 100 years, not {value!r}")
    return float(value)


def in_words(length: float) -> str:
    """Spell seconds in their two largest units: "0.25 s", "40 s", "5 min", "3 d 4 h"."""
    if length < 60:
        return f"{round(length, 2):g} s"
    rest = round(length)
    parts: list[str] = []
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count} {unit}" if count else "")
    return " ".join(filter(None, parts[:2]))
