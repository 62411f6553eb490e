"""Rates, and the sliding window that keeps to one."""

import re
from bisect import insort
from functools import lru_cache
from typing import NamedTuple, Self

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_WORDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), "s"),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), "m"),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), "h"),
    **dict.fromkeys(("d", "day", "days"), "d"),
}
_RATE = re.compile(
    r"(\d{1,10}|[1-9]\d{0,2}(?:[, _]\d{3}){1,3}) *(?:/|per|an?|every|in) *(\d{1,8})? *([a-z]+)"
)
_LONGEST_PERIOD = 366 * 86400
_PACE_STEP = 0.25
_GRACE_SHARE, _LONGEST_GRACE = 0.06, 1.0
_MOST_ENTRIES = 64


class Rate(NamedTuple):
    """At most `starts` in any `period` seconds."""

    starts: int
    period: float

    @classmethod
    def pace(cls, per_second: float, step: float = _PACE_STEP) -> Self:
        """An even flow: what `per_second` allows in about `step` seconds, and at least one."""
        starts = max(1, int(per_second * step))
        return cls(starts, starts / per_second)

    @property
    def grace(self) -> float:
        """Seconds that a job has from its claim to its start. It is counted as starting at their end."""
        return min(self.period * _GRACE_SHARE, _LONGEST_GRACE)

    def __str__(self) -> str:
        unit = max((unit for unit, size in _UNITS.items() if self.period % size == 0), key=_UNITS.__getitem__)
        length = int(self.period) // _UNITS[unit]
        return f"{self.starts}/{length if length > 1 else ''}{unit}"


@lru_cache(maxsize=256)
def parse(text: str) -> Rate:
    """Read "10/s", "500/15m" or "1,000 per day". Raises a `ValueError` that suggests a spelling."""
    match = _RATE.fullmatch(" ".join(text.lower().split()))
    if not match or match[3] not in _WORDS:
        raise ValueError(f"{text[:100]!r} cannot be read as a rate. {_suggestion(text.strip().lower())}")
    rate = Rate(int(re.sub("[, _]", "", match[1])), int(match[2] or 1) * _UNITS[_WORDS[match[3]]])
    if not rate.starts:
        raise ValueError(f"{text!r} would let no job start. To stop them all, pause the policy.")
    if not 0 < rate.period <= _LONGEST_PERIOD:
        raise ValueError(f"{text!r} must have a period from one second to 366 days.")
    return rate


def _suggestion(text: str) -> str:
    if match := re.fullmatch(r"([1-9]\d{0,9}) *(?:rps|qps)?", text):
        return f"Did you mean '{match[1]}/s'?"
    if (match := re.fullmatch(r"(\d{0,9}\.\d{1,3}) *(?:/ *([smhd]))?", text)) and float(match[1]):
        per, unit = float(match[1]), match[2] or "s"
        length = next(length for length in range(1, 1001) if round(per * length, 6).is_integer())
        return f"Did you mean '{Rate(round(per * length), length * _UNITS[unit])}'?"
    return "Write a whole number of starts and a period, such as '10/s', '600/m', '500/15m' or '1000/d'."


class Window:
    """The starts that still count against a rate, as pairs of a time and a number.

    Neighbouring pairs are merged at the later time, which bounds their number and never allows more.
    """

    def __init__(self, rate: Rate, entries: list[list[float]], now: float) -> None:
        self.rate, self._now = rate, now
        self.entries = [entry for entry in entries if entry[0] + rate.period > now]
        self.has_changed = False

    @property
    def used(self) -> int:
        return int(sum(starts for _, starts in self.entries))

    @property
    def room(self) -> int:
        return max(self.rate.starts - self.used, 0)

    @property
    def opens_at(self) -> float:
        """When it next has room."""
        excess, opens_at = float(self.used - self.rate.starts), self._now
        for at, starts in self.entries:
            if excess < 0:
                break
            excess, opens_at = excess - starts, at + self.rate.period
        return opens_at

    @property
    def empty_at(self) -> float:
        return self.entries[-1][0] + self.rate.period if self.entries else self._now

    def add(self, at: float, starts: int) -> None:
        entries, self.has_changed = self.entries, True
        if entries and entries[-1][0] == at:
            entries[-1][1] += starts
        else:
            insort(entries, [at, starts])
        if len(entries) > _MOST_ENTRIES:
            cheapest = min(
                range(len(entries) - 1), key=lambda i: (entries[i + 1][0] - entries[i][0]) * entries[i][1]
            )
            entries[cheapest + 1][1] += entries[cheapest][1]
            del entries[cheapest]

    def reserve(self, not_before: float = 0) -> float:
        """Count one start at the first time that has room for it, move on to that time, and return it."""
        self._now = max(self.opens_at, not_before)
        self.entries = [entry for entry in self.entries if entry[0] + self.rate.period > self._now]
        self.add(self._now, 1)
        return self._now

    def remove(self, at: float) -> bool:
        """Take back one start that was added at that time. False if it no longer counts."""
        entry = next((entry for entry in self.entries if entry[0] >= at), None)
        if entry is None or at + self.rate.period <= self._now:
            return False
        entry[1] -= 1
        self.has_changed = True
        if not entry[1]:
            self.entries.remove(entry)
        return True
