"""Listing the code's policies in the admin, and keeping the history of their overrides."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from celery_resilient.core.text import label
from celery_resilient.registry import policies_of
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import Action, PolicyChange, RetryPolicy
from django_celery_resilient.models.policy import BREAKER_FIELDS, POLICY_FIELDS
from django_celery_resilient.operations import audit, bulk
from django_celery_resilient.registry import loaded_app

FIELDS = (*POLICY_FIELDS, "breaker", *(f"breaker_{name}" for name in BREAKER_FIELDS))


def sync() -> None:
    """Give each policy of the code that has no row one.

    What a row says of the code is the workers' to renew: this process may have older code, or less of it.
    """
    rows = RetryPolicy.objects.using(write_alias())
    known = set(rows.values_list("name", flat=True))
    for policy, tasks in policies_of(loaded_app()).items():
        if policy.name not in known:
            rows.get_or_create({"declared": asdict(policy), "tasks": sorted(tasks)}, name=policy.name)


def overrides(row: RetryPolicy) -> dict[str, Any]:
    """The row's fields as JSON, with durations in seconds and None where it follows the code."""
    values = {name: getattr(row, name) for name in FIELDS}
    plain = json.loads(json.dumps(values, default=timedelta.total_seconds))
    return {name: None if value in ("", []) else value for name, value in plain.items()}


def overridden(row: RetryPolicy) -> list[str]:
    """The fields in which the row does not follow the code."""
    return [name for name, value in overrides(row).items() if value is not None]


def add(row: RetryPolicy, *, actor: str = "") -> None:
    """Save a new row, which the caller has validated."""
    with bulk.writing(using := write_alias()):
        row.save(using=using)
        audit.record(using, Action.Verb.POLICY, row, actor, "added")
        _record_change(using, row, {}, actor)


def change(
    name: str, values: Mapping[str, Any], *, actor: str = "", expected: Mapping[str, Any] | None = None
) -> int:
    """Set some of a row's `overrides`, and count those that differ. Raises `ValidationError`.

    `expected` has the overrides as the person saw them. The change is refused if it would overwrite a
    field that somebody has set to another value since.
    """
    with bulk.writing(using := write_alias()):
        row = RetryPolicy.objects.using(using).select_for_update().get(name=name)
        before = overrides(row)
        if expected is not None:
            _refuse_conflicts(
                row, [field for field in values if before[field] not in (expected.get(field), values[field])]
            )
        given = RetryPolicy(**{field: value for field, value in values.items() if value is not None})
        for field in values:
            setattr(row, field, getattr(given, field))
        row.clean()
        row.save(using=using)
        return _record_change(using, row, before, actor)


def revert(made: PolicyChange, *, actor: str = "") -> int:
    """Put back what one change altered. Raises `ValidationError` if a later one altered the same field."""
    return change(made.policy.name, made.before, actor=actor, expected=made.after)


def delete(row: RetryPolicy, *, actor: str = "") -> None:
    """Delete a row and its history. The audit keeps its last overrides."""
    with bulk.writing(using := write_alias()):
        audit.record(using, Action.Verb.POLICY, row, actor, "deleted", before=overrides(row))
        row.delete(using=using)


def _refuse_conflicts(row: RetryPolicy, fields: list[str]) -> None:
    if not fields:
        return
    authors = {name: made.actor for made in row.changes.using(row._state.db).reverse() for name in made.after}
    problem = _("%(field)s has since been changed by %(actor)s. Open the policy again to see its value.")
    raise ValidationError(
        [problem % {"field": name, "actor": authors.get(name) or _("somebody")} for name in fields]
    )


def _record_change(using: str, row: RetryPolicy, old: Mapping[str, Any], actor: str) -> int:
    """Note the fields in which a saved row differs from its `old` overrides, and count them."""
    after = {name: value for name, value in overrides(row).items() if value != old.get(name)}
    if after:
        before = {name: old.get(name) for name in after}
        audit.record(using, Action.Verb.POLICY, row, actor, before=before, after=after)
        PolicyChange.objects.using(using).create(
            policy_id=row.pk, actor=label(actor), before=before, after=after
        )
    return len(after)
