"""Form fields that take what people ordinarily type. All are optional unless told otherwise."""

import json
import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from celery_resilient.core.text import label
from django_celery_resilient.queries.durations import (
    parse_duration,
    parse_duration_or_moment,
    parse_durations,
    parse_moment,
    spell_duration,
)

MOST_IDS = 10_000


class Typed(forms.Field):
    """Reads its text with `parse`, whose `ValueError` becomes the field's error."""

    in_time_zone = False
    """Whether a form must name its time zone beside the field."""

    def __init__(self, *, required: bool = False, **options: Any) -> None:
        super().__init__(required=required, **options)

    def to_python(self, value: Any) -> Any:
        text = "" if value is None else str(value).strip()
        try:
            return self.parse(text) if text else None
        except ValueError as error:
            raise ValidationError(str(error)) from None

    def parse(self, text: str) -> Any:
        raise NotImplementedError


class Name(Typed):
    def parse(self, text: str) -> str:
        return label(text)


class WholeNumber(Typed):
    """A text box, since a browser's number box drops or rewrites what it cannot read."""

    def parse(self, text: str) -> int:
        if not re.fullmatch(r"[+-]?(\d{1,18}|[1-9]\d{0,2}([, _]\d{3}){1,5})", text):
            raise ValueError(_("“%s” cannot be read: it must be an integer, such as 10.") % text[:100])
        return int(re.sub("[, _]", "", text))


class Number(Typed):
    def parse(self, text: str) -> float:
        return parse_number(text)

    def prepare_value(self, value: Any) -> Any:
        return str(value).removesuffix(".0") if isinstance(value, float) else value


class Duration(Typed):
    def parse(self, text: str) -> timedelta:
        return parse_duration(text)

    def prepare_value(self, value: Any) -> Any:
        return spell_duration(value) if isinstance(value, timedelta | int | float) else value


class Moment(Typed):
    in_time_zone = True

    def __init__(self, *, ahead: bool = False, end: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.ahead, self.end = ahead, end

    def parse(self, text: str) -> datetime:
        return parse_moment(text, ahead=self.ahead, end=self.end)


class DurationOrMoment(Typed):
    in_time_zone = True

    def parse(self, text: str) -> timedelta | datetime:
        return parse_duration_or_moment(text)


class Json(Typed):
    """Unlike Django's field, takes `[]` and `{}` for values, and says where the text goes wrong."""

    empty_values = [None]

    def parse(self, text: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(_("This is not JSON: %s") % error) from None


class Durations(Typed):
    """A list of durations, as seconds."""

    def parse(self, text: str) -> list[float]:
        return [wait.total_seconds() for wait in parse_durations(text)]

    def prepare_value(self, value: Any) -> Any:
        return ", ".join(map(spell_duration, value)) if isinstance(value, list | tuple) else value


class SomeOf(Typed):
    """Choices separated by commas, each by its value or its label; or `all`."""

    def __init__(self, choices: Iterable[tuple[str, Any]], **options: Any) -> None:
        self.choices = dict(choices)
        super().__init__(help_text=", ".join(self.choices), **options)

    def parse(self, text: str) -> list[str]:
        if _plain(text) == "all":
            return list(self.choices)
        known = {_plain(name): value for value, title in self.choices.items() for name in (value, title)}
        for part in text.split(","):
            if _plain(part) not in known:
                message = _("“%(given)s” is not one of: %(choices)s.")
                raise ValueError(message % {"given": part.strip()[:100], "choices": ", ".join(self.choices)})
        return list(dict.fromkeys(known[_plain(part)] for part in text.split(",")))


class Ids(Typed):
    """Primary keys separated by commas or spaces."""

    def __init__(self, each: forms.Field, **options: Any) -> None:
        super().__init__(help_text="id,id,...", **options)
        self.each = each

    def parse(self, text: str) -> list[Any]:
        parts = text.replace(",", " ").split()
        if not 0 < len(parts) <= MOST_IDS:
            raise ValueError(_("Give between 1 and %d ids.") % MOST_IDS)
        return [self._id(part) for part in parts]

    def _id(self, text: str) -> Any:
        try:
            return self.each.clean(text)
        except ValidationError:
            raise ValueError(_("“%s” is not an id. For a key, use the key filter.") % text[:100]) from None


def parse_number(text: str) -> float:
    """Read `1.5` or `1,5`, or raise a `ValueError`. `1,500` is refused, since it has two readings."""
    text = text.strip()
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        message = _("“%(given)s” is unclear. Write %(whole)s or %(fraction)s.")
        raise ValueError(
            message % {"given": text, "whole": text.replace(",", ""), "fraction": text.replace(",", ".")}
        )
    if not re.fullmatch(r"[+-]?(\d{1,18}[.,]?|\d{0,18}[.,]\d{1,18})([eE][+-]?\d\d?)?", text):
        raise ValueError(_("“%s” is not a number. Write it like 2 or 0.5.") % text[:100])
    return float(text.replace(",", "."))


def integer_ids(**options: Any) -> Ids:
    """The ids of a table that numbers its rows. A larger number than its column holds is no id."""
    return Ids(forms.IntegerField(min_value=1, max_value=2**63 - 1), **options)


def _plain(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())
