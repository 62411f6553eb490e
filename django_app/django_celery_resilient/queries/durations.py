"""Durations and times as people type them."""

import calendar
import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from itertools import pairwise

from django import forms
from django.core.exceptions import ValidationError
from django.forms.utils import from_current_timezone
from django.utils import dateparse, dates, timezone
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
_DECIMAL_COMMA = re.compile(r"(?<![\d.:])\d+,\d+\s*[a-z]|^\d+,\d$")
_TIME_OF_DAY = re.compile(r"(?:^|[ ,]+)(?:at )?(\d{1,2})(?::(\d\d)(?::(\d\d))?|(?= ?[ap]m)) ?([ap]m)?$")
_NAMED_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}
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


def parse_durations(text: str) -> list[timedelta]:
    """Read `10s, 5m, 1h 30m` or `10s 5m 1h`, or raise a `ValueError`.

    Without a comma, falling units make one duration (`1h 30m`), and rising or equal ones make a list.
    """
    text = " ".join(text.lower().strip("[] ").split())
    if _DECIMAL_COMMA.search(text):
        message = _("The comma in “%s” is unclear. Write 1.5m for a fraction, or 1s, 5m for two waits.")
        raise ValueError(message % text[:_LONGEST_TEXT])
    groups = filter(None, map(str.strip, re.split("[,;]", text)))
    return [parse_duration(part) for group in groups for part in _split_if_a_list(group)]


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

    With `ahead`, a duration counts forward, and a time of day that has passed is tomorrow's. With `end`, a
    day, minute or second stands for the instant at which it is over, so that a range includes it. A time
    without an offset is in the current time zone.
    """
    text = " ".join(text.split())
    with suppress(ValueError, ValidationError, OverflowError):
        if len(text) <= _LONGEST_TEXT and (found := _calendar(text.lower())):
            when, span = found
            if ahead and _TIME_OF_DAY.fullmatch(text.lower()) and times.epoch(_placed(when)) <= clock.now():
                when += timedelta(days=1)
            return times.moment(times.epoch(_placed(when + span * end)))
        if text.lower() == "now":
            return times.now()
        # A bare number could as well be a year or an hour as seconds.
        if not re.fullmatch(_NUMBER, text):
            distance = text.lower().removeprefix("in ") if ahead else text.lower().removesuffix(" ago")
            return times.now(parse_duration(distance).total_seconds() * (1 if ahead else -1))
    message = _("“%s” is not a time. Write it like 2030-01-31 14:05, 14:05 or 2h.")
    raise ValueError(message % text[:_LONGEST_TEXT])


def parse_duration_or_moment(text: str) -> timedelta | datetime:
    """Read how long to wait, or until when; or raise a `ValueError`."""
    if re.fullmatch(r"0?[1-9]\d?:\d\d:\d\d", text.strip()):
        message = _("“%s” could be a length or a time of day. Write it like 1h 30m, or like 14:30.")
        raise ValueError(message % text.strip())
    with suppress(ValueError):
        return parse_duration(text)
    return parse_moment(text, ahead=True)


def _placed(when: datetime) -> datetime:
    return when if when.tzinfo else from_current_timezone(when)


def _seconds(text: str) -> float | None:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if _CLOCK.fullmatch(text) and (length := dateparse.parse_duration(text)) is not None:
        return length.total_seconds()
    parts = _parts(text)
    if parts and all(larger > smaller for (_a, larger), (_b, smaller) in pairwise(parts)):
        return sum(float(number) * unit for number, unit in parts)
    return None


def _parts(text: str) -> list[tuple[str, float]]:
    """Each number with the seconds in its unit. Empty unless the whole text is such parts."""
    parts = re.findall(_PART, text) if len(text) <= _LONGEST_TEXT and _PARTS.fullmatch(text) else []
    known = all(unit in _UNITS for _number, unit in parts)
    return [(number, _UNITS[unit]) for number, unit in parts] if known else []


def _split_if_a_list(text: str) -> list[str]:
    if all(re.fullmatch(_NUMBER, word) for word in text.split()):
        return text.split()
    parts = _parts(text)
    if parts and all(earlier <= later for (_a, earlier), (_b, later) in pairwise(parts)):
        return [part[0] for part in re.finditer(_PART, text)]
    return [text]


def _calendar(text: str) -> tuple[datetime, timedelta] | None:
    """The instant that the text names, and how long the day, minute or second that it names lasts."""
    if day := _day(text):
        return datetime.combine(day, time()), timedelta(days=1)
    if (found := _TIME_OF_DAY.search(text)) and (day := _day(text[: found.start()] or "today")):
        hour, minute, second, half = found.groups()
        if half and not 1 <= int(hour) <= 12:
            return None
        hour = int(hour) % 12 + 12 * (half == "pm") if half else int(hour)
        when = datetime.combine(day, time(hour, int(minute or 0), int(second or 0)))
        return when, timedelta(seconds=1 if second else 60)
    try:
        exact = None if text.isdigit() else forms.DateTimeField().clean(text.upper())
    except ValidationError:
        return None
    seconds = re.search(r"(?<![+\-\d])\d{1,2}:\d\d:\d\d(\.\d)?", text)
    span = (0 if seconds[1] else 1) if seconds else 60  # A fraction of a second names an instant.
    return (exact, timedelta(seconds=span)) if exact else None


def _day(text: str) -> date | None:
    """Read `tomorrow`, a date in one of Django's formats, or `Jan 4` as the pages write it."""
    if text in _NAMED_DAYS:
        return _today() + timedelta(days=_NAMED_DAYS[text])
    with suppress(ValidationError):
        day: date = forms.DateField().clean(text)
        return day
    spellings = (dates.MONTHS_3, dates.MONTHS, dict(enumerate(calendar.month_abbr)))
    months = {str(name).lower(): number for names in spellings for number, name in names.items()}
    day_first = re.sub(r"^([^\W\d]+)\.? (\d{1,2})\b", r"\2 \1", text)
    found = re.fullmatch(r"(\d{1,2})\.? ([^\W\d]+)\.?(?:,? (\d{4}))?", day_first)
    if found and found[2] in months:
        return date(int(found[3] or _today().year), months[found[2]], int(found[1]))
    return None


def _today() -> date:
    return datetime.fromtimestamp(clock.now(), timezone.get_current_timezone()).date()
