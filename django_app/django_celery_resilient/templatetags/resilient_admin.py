"""Tags and filters for the admin's templates."""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any

from django import template
from django.urls import reverse
from django.utils.formats import date_format, number_format
from django.utils.html import format_html
from django.utils.http import urlencode
from django.utils.timezone import template_localtime  # type: ignore[attr-defined]
from django.utils.translation import gettext as _
from django.utils.translation import pgettext

from celery_resilient.core import clock
from celery_resilient.core.durations import in_words
from celery_resilient.execution.tracebacks import is_library
from django_celery_resilient import times

register = template.Library()

_FRAME = re.compile(r'^  File "([^"\n]*).*\n(?:    .*\n)*', re.MULTILINE)


@register.simple_tag(takes_context=True)
def link(context: template.RequestContext, name: str, /, *args: object, **query: object) -> str:
    """One of our URLs on the current admin site, with the filters that are not blank."""
    site = context.request.resolver_match.namespace  # type: ignore[union-attr]
    address = reverse(f"admin:django_celery_resilient_{name}", args=args, current_app=site)
    given = {key: str(value) for key, value in query.items() if value}
    return f"{address}?{urlencode(given)}" if given else address


@register.simple_tag(takes_context=True)
def href(context: template.RequestContext, name: str, /, *args: object, **query: object) -> str:
    """A `link` as an attribute, or nothing if this person may not open that page."""
    if name.partition("_")[0] not in context["viewable"]:
        return ""
    return format_html('href="{}"', link(context, name, *args, **query))


@register.filter
def own_frames(traceback: str) -> str:
    """A traceback with each run of frames in libraries, ours included, folded into one line."""
    fold = f"  {_('… in libraries')}\n"
    folded = _FRAME.sub(lambda frame: fold if is_library(frame[1]) else frame[0], traceback)
    return re.sub(f"(?:{re.escape(fold)})+", lambda _run: fold, folded)


@register.filter
def moment(when: datetime | None) -> str:
    """To the second, with the distance from now as its tooltip."""
    return _time(when, _exact(when), _relative(when)) if when else "-"


@register.filter
def relative(when: datetime | None) -> str:
    return _time(when, _relative(when), _exact(when)) if when else "-"


@register.filter
def age(when: datetime) -> str:
    return in_words(round(abs(clock.now() - times.epoch(when))))


@register.filter
def duration(seconds: float) -> str:
    return in_words(seconds)


@register.filter
def up_to(low: float, high: float) -> str:
    """A range of durations, or the one duration if its ends are alike."""
    return " \N{EN DASH} ".join(dict.fromkeys(map(in_words, sorted((low, high)))))


@register.filter
def grouped(number: Any) -> str:
    return number_format(number, force_grouping=True)


@register.filter
def as_text(value: object) -> str:
    """An audit record's detail."""
    if isinstance(value, dict):
        return ", ".join(f"{name}={'-' if each is None else as_text(each)}" for name, each in value.items())
    if isinstance(value, str) and re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.+-]+", value):
        with suppress(ValueError):
            return _exact(datetime.fromisoformat(value))
    return str(value)


@register.filter
def last_part(dotted: str) -> str:
    return dotted.rpartition(".")[2]


def _time(when: datetime, text: str, tooltip: str) -> str:
    return format_html('<time datetime="{}" title="{}">{}</time>', when.isoformat(), tooltip, text)


def _exact(when: datetime) -> str:
    if when.year == times.now().year:
        return date_format(template_localtime(when), pgettext("a date format", "M j, H:i:s"))
    return date_format(template_localtime(when), pgettext("a date format", "M j, Y, H:i:s"))


def _relative(when: datetime) -> str:
    return (_("in %s") if times.epoch(when) > clock.now() else _("%s ago")) % age(when)
