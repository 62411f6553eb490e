"""The geometry of our two charts, which templates draw as SVG.

Lengths are percentages, so a chart fills any width without stretching its text. They are strings, so that no
locale puts a comma in them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from django.utils.formats import number_format
from django.utils.translation import gettext_lazy as _

from celery_resilient.core.durations import in_words
from django_celery_resilient.admin.schedule import Schedule
from django_celery_resilient.queries.overview import Bucket

OUTCOMES = {
    "died": _("Deaths"),
    "timed_out": _("Timeouts"),
    "retried": _("Retries"),
    "succeeded": _("Successes"),
}
_BAR_SHARE = 0.76
_MOST_TICKS = 12


class Bar(NamedTuple):
    style: str
    x: str
    y: str
    width: str
    height: str
    subject: Any


class Tick(NamedTuple):
    at: str
    label: Any


class Chart(NamedTuple):
    bars: list[Bar]
    levels: list[Tick]
    ticks: list[Tick]


def outcomes(buckets: Sequence[Bucket]) -> Chart:
    """Stacked bars, with deaths on the axis, where a few are easiest to see."""
    top = _round_up(max(sum(bucket.counts.values()) for bucket in buckets))
    bars = []
    for at, bucket in enumerate(buckets):
        below = 0
        for name in OUTCOMES:
            if count := bucket.counts[name]:
                subject = {"start": bucket.start, "count": count, "name": OUTCOMES[name]}
                bars.append(_bar(name, at, len(buckets), below / top, (below + count) / top, subject))
                below += count
    levels = _levels([number_format(level, force_grouping=True) for level in (0, top // 2, top)])
    every = len(buckets) // 6
    labelled = range(every // 2, len(buckets), every)
    ticks = [Tick(_middle(at, len(buckets)), buckets[at].start) for at in labelled]
    return Chart(bars, levels, ticks)


def waits(schedule: Schedule) -> Chart:
    """A bar for each wait: solid up to the shortest that it can be, and pale through its jitter band."""
    rows = schedule.waits
    top = max((row.longest for row in rows), default=0) or 1
    bars = [
        _bar(style, at, len(rows), low / top, high / top, row)
        for at, row in enumerate(rows)
        for style, low, high in (("wait", 0, row.shortest), ("jitter", row.shortest, row.longest))
        if high > low
    ]
    every = math.ceil(len(rows) / _MOST_TICKS) or 1
    ticks = [Tick(_middle(at, len(rows)), rows[at].attempt) for at in range(0, len(rows), every)]
    return Chart(bars, _levels([in_words(top * share) for share in (0, 0.5, 1)]), ticks)


def _bar(style: str, at: int, slots: int, low: float, high: float, subject: Any) -> Bar:
    left = (at + (1 - _BAR_SHARE) / 2) / slots
    x, y, width, height = map(_percent, (left, 1 - high, _BAR_SHARE / slots, high - low))
    return Bar(style, x, y, width, height, subject)


def _levels(labels: Sequence[str]) -> list[Tick]:
    return [Tick(_percent(share), label) for share, label in zip((1, 0.5, 0), labels, strict=True)]


def _middle(at: int, slots: int) -> str:
    return _percent((at + 0.5) / slots)


def _percent(share: float) -> str:
    return f"{share:.3%}"


def _round_up(count: int) -> int:
    """The next round number that has a whole half."""
    power: int = 10 ** (len(str(count)) - 1)
    return next(power * factor for factor in (2, 4, 6, 8, 10) if power * factor >= count)
