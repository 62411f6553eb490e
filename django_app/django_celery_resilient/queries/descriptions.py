"""Filters in words that a person can check, in place of the ids that links carry."""

from typing import Any

from django.utils.translation import gettext as _

from celery_resilient.core.decision import Reason
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import Circuit, DeadLetter, Pause
from django_celery_resilient.queries.fields import SomeOf
from django_celery_resilient.queries.filters import Filters

_NAMED_ROWS = 3


def describe_filters(filters: Filters[Any]) -> dict[str, Any]:
    """The value of each given filter, as text or as a time."""
    return {name: _describe(filters, name, value) for name, value in filters.values.items()}


def describe_cause(kind: str) -> str:
    """A cause's task, error type and place, taken from one of its letters."""
    every = {"status__in": DeadLetter.Status.values, "reason__in": list(Reason)}  # So that the index serves.
    letters = DeadLetter.objects.using(write_alias()).filter(kind=kind, **every)
    found = letters.values_list("task_name", "error_type", "place")[:1]
    return " · ".join(filter(None, found[0])) if found else _("one that no letter has any more")


def _describe(filters: Filters[Any], name: str, value: Any) -> Any:
    field = filters.fields[name]
    if isinstance(field, SomeOf):
        return ", ".join(str(field.choices[each]) for each in value)
    if name == "ids":
        return _describe_rows(filters, value)
    if name == "kind":
        return describe_cause(value)
    if name == "gate":
        return _describe_gate(value)
    return ", ".join(map(str, value)) if isinstance(value, list) else value


def _describe_rows(filters: Filters[Any], ids: list[Any]) -> str:
    rows = filters.model._default_manager.using(write_alias()).filter(pk__in=ids[:_NAMED_ROWS])
    names = ", ".join(map(str, rows.only("task_name", "key", "task_id").order_by("pk")))
    more = len(ids) - _NAMED_ROWS
    return _("%(names)s and %(more)d more") % {"names": names, "more": more} if more > 0 else names or "-"


def _describe_gate(gate: str) -> str:
    kind, _colon, pk = gate.partition(":")
    if (
        kind == "pause"
        and pk.isdecimal()
        and (pause := Pause.objects.using(write_alias()).filter(pk=pk).first())
    ):
        return _("the pause of %s") % pause
    if kind == "breaker" and (circuit := Circuit.objects.using(write_alias()).filter(pk=pk).first()):
        return _("the breaker of %s") % circuit
    return gate
