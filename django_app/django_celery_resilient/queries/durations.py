"""Durations and times as people type them."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta

from django import forms
from django.core.exceptions import ValidationError
from django.forms.utils import from_current_timezone
from django.utils import dateparse, timezone
from django.utils.translation import gettext as _

from celery_resilient.core import clock
from celery_resilient.core.durations import LONGEST
from django_celery_resilient import times

_UNITS = {
    name: size
    for size, names in {
        0.001: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
_NUMBER = r"(?:\d{1,12}(?:\.\d{0,12})?|\.\d{1,12})"
_PART = rf"({_NUMBER})\s*([a-z]+)"
_PARTS = re.compile(rf"(?:{_PART}(?:\s*,)?\s*(?:and\s+)?)+")
_CLOCK = re.compile(r"(?:\d{1,6} (?:days?,? )?)?\d{1,6}:[0-5]?\d:[0-5]?\d(?:\.\d+)?")
_LONGEST_TEXT = 100


def parse_duration(text: str) -> timedelta:
    """Read `90`, `90s`, `5m`, `1h 30m`, `2 Hours`, `1.5d` or `00:05:00`, or raise a `ValueError`."""
    length = _seconds(" ".join(text.lower().split())) if len(text) <= _LONGEST_TEXT else None
    if length is None:
        message = _("“%s” is not a duration. Write it like 90, 90s, 5m, 1h 30m or 00:05:00.")
        raise ValueError(message % text[:_LONGEST_TEXT])
    if length > LONGEST:
        raise ValueError(_("“%s” is longer than 100 years.") % text)
    return timedelta(seconds=length)


def spell_duration(length: timedelta | float) -> str:
    """The shortest text that `parse_duration` reads back as exactly this length."""
    rest, parts = length if isinstance(length, timedelta) else timedelta(seconds=length), []
    for unit in "dhm":
        count, rest = divmod(rest, timedelta(seconds=_UNITS[unit]))
        if count:
            parts.append(f"{count}{unit}")
    if rest or not parts:
        parts.append(f"{rest.total_seconds():f}".rstrip("0").rstrip(".") + "s")
    return " ".join(parts)


def parse_moment(text: str, *, ahead: bool = False, end: bool = False) -> datetime:
    """Read a date, a time of today, both, or a duration back from now; or raise a `ValueError`.

    With `ahead`, a duration counts forward. With `end`, a day or a minute stands for the instant at
    which it is over, so that a range includes it. A time without an offset is in the current time zone.
    """
    text = " ".join(text.split())
    with suppress(ValueError, ValidationError, OverflowError):
        if found := _calendar(text):
            when, span = found
            return times.moment(times.epoch(_placed(when + span * end)))
        if text.lower() == "now":
            return times.now()
        # A bare number could as well be a year or an hour as seconds.
        if not re.fullmatch(_NUMBER, text):
            distance = text.lower().removeprefix("in ") if ahead else text.lower().removesuffix(" ago")
            return times.now(parse_duration(distance).total_seconds() * (1 if ahead else -1))
    message = _("“%s” is not a time. Write it like 2030-01-31 14:05, 14:05 or 2h.")
    raise ValueError(message % text[:_LONGEST_TEXT])


def _placed(when: datetime) -> datetime:
    return when if when.tzinfo else from_current_timezone(when)


def _seconds(text: str) -> float | None:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if _CLOCK.fullmatch(text) and (length := dateparse.parse_duration(text)) is not None:
        return length.total_seconds()
    parts = re.findall(_PART, text) if _PARTS.fullmatch(text) else []
    if parts and all(unit in _UNITS for _number, unit in parts):
        return sum(float(number) * _UNITS[unit] for number, unit in parts)
    return None


def _calendar(text: str) -> tuple[datetime, timedelta] | None:
    """The instant that the text names, and how long the day or minute that it names lasts."""
    if re.fullmatch(r"\d{1,2}:\d\d(:\d\d)?", text):
        text = f"{_today()} {text}"
    elif text.lower() in ("today", "yesterday"):
        text = str(_today() - timedelta(days=text.lower() == "yesterday"))
    try:
        return datetime.combine(forms.DateField().clean(text), time()), timedelta(days=1)
    except ValidationError:
        pass
    try:
        when = None if text.isdigit() else forms.DateTimeField().clean(text.upper())
    except ValidationError:
        return None
    has_seconds = re.search(r"(?<![+\-\d])\d{1,2}:\d\d:\d\d", text)
    return when and (when, timedelta(minutes=not has_seconds))


def _today() -> date:
    return datetime.fromtimestamp(clock.now(), timezone.get_current_timezone()).date()
