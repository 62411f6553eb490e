"""How each field of a policy is read from text, in the admin's form and on the command line alike."""

import builtins
import sys
from collections.abc import Iterator
from typing import Any

from django.db import models
from django.utils.translation import gettext as _

from celery_resilient.classify import class_name
from celery_resilient.classify.class_names import dotted_names
from celery_resilient.core import rates
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import DeadLetter, RetryPolicy
from django_celery_resilient.queries.fields import Duration, Durations, Number, Typed, WholeNumber

_LETTERS_TO_SEARCH = 1000
_MOST_SUGGESTIONS = 5


class ErrorNames(Typed):
    """Names of exception classes, separated by commas or spaces. One that can never match is refused.

    A name in a module that this process has not imported is accepted, since only a worker may have it.
    """

    def parse(self, text: str) -> list[str]:
        names = text.replace(",", " ").split()
        for name in names:
            if _never_matches(name):
                problem = _("“%s” would match no error. Write dotted names, such as requests.HTTPError.")
                near = ", ".join(_errors_named(name.rpartition(".")[2]))
                hint = _("Did you mean %s?") % near if near else ""
                raise ValueError(f"{problem % name[:100]} {hint}".strip())
        return names

    def prepare_value(self, value: Any) -> Any:
        return ", ".join(value) if isinstance(value, list | tuple) else value


class RateText(Typed):
    def parse(self, text: str) -> str:
        return str(rates.parse(text))


_BY_NAME: dict[str, type[Typed]] = {
    "max_rate": RateText,
    "tenant_rate": RateText,
    "delays": Durations,
    "retry_on": ErrorNames,
    "fail_on": ErrorNames,
}
_BY_COLUMN: dict[type, type[Typed]] = {
    models.DurationField: Duration,
    models.PositiveIntegerField: WholeNumber,
    models.FloatField: Number,
}


def text_field(name: str) -> type[Typed] | None:
    """The form field that reads a policy's field. None for a field that is chosen from a menu."""
    return _BY_NAME.get(name) or _BY_COLUMN.get(type(RetryPolicy._meta.get_field(name)))


def _never_matches(name: str) -> bool:
    module_name, _dot, attribute = name.rpartition(".")
    module = sys.modules.get(module_name) if module_name else builtins
    if module is None:
        return False
    found = vars(module).get(attribute)
    if isinstance(found, type) and issubclass(found, BaseException):
        return False
    return not (any(name in dotted_names(cls) for cls in _loaded_errors()) or name in _recent_error_types())


def _errors_named(short: str) -> list[str]:
    """The full names of known errors with this class name, those of recent dead letters first."""
    known = (*_recent_error_types(), *sorted(map(class_name, _loaded_errors())))
    alike = (name for name in known if name.rpartition(".")[2].lower() == short.lower())
    return list(dict.fromkeys(alike))[:_MOST_SUGGESTIONS]


def _recent_error_types() -> list[str]:
    letters = DeadLetter.objects.using(write_alias()).order_by("-pk")
    return list(letters.values_list("error_type", flat=True)[:_LETTERS_TO_SEARCH])


def _loaded_errors(base: type[BaseException] = BaseException) -> Iterator[type]:
    yield base
    for subclass in base.__subclasses__():
        yield from _loaded_errors(subclass)
