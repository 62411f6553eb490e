"""The form of a policy's overrides, with what the code says beside each field."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from django import forms
from django.utils.text import capfirst
from django.utils.translation import gettext_lazy as _

from celery_resilient.policy import DEFAULTS, Breaker, Policy
from django_celery_resilient.models import RetryPolicy
from django_celery_resilient.operations.policies import FIELDS, overrides
from django_celery_resilient.queries.fields import Json
from django_celery_resilient.queries.policy_fields import text_field

SECTIONS: dict[Any, dict[str, Any]] = {
    _("Attempts and waits"): {
        "max_attempts": _("Failed attempts before the dead letter, the first included."),
        "backoff": _("How the wait grows."),
        "delay": _("The first wait."),
        "multiplier": _("The growth of an exponential backoff."),
        "max_delay": _("The longest wait."),
        "delays": _("Waits in place of the curve, such as 10s, 5m, 1h 30m. The last repeats."),
        "jitter": _("The random part of a wait: half of it, all of it or none."),
    },
    _("Time limits"): {
        "timeout": _("For each attempt."),
        "on_timeout": _("Choose dead_letter for writes that may have gone through."),
        "deadline": _("For the whole job from its first attempt, waits included."),
    },
    _("Errors"): {
        "retry_on": _("Dotted names of exception classes, separated by commas."),
        "fail_on": _("The same, for errors that must not be retried."),
        "on_unknown": _("For an error that no rule knows."),
        "max_crashes": _("Process deaths before the dead letter."),
    },
    _("Breaker"): {
        "breaker": _("Holds the jobs while a service is down."),
        "breaker_failures": _("How many different jobs must fail to open it."),
        "breaker_cooldown": _("The wait before the first probe. It doubles."),
        "breaker_max_cooldown": _("The longest wait between probes."),
    },
    _("Limits and order"): {
        "max_concurrency": _("The most jobs that run at once, across all workers."),
        "tenant_concurrency": _("The same for each tenant, in tasks that have tenant_of."),
        "max_rate": _("The most starts in any such period, such as 10/s, 600/m or 500/15m."),
        "tenant_rate": _("The same for each tenant."),
        "after_dead_letter": _("Whether an ordered job's dead letter blocks the jobs behind it."),
    },
    _("Pace and history"): {
        "release_per_second": _("How fast waiting jobs go out, across all workers."),
        "keep_succeeded": _("How long a finished job can be looked up."),
    },
}

_FOLLOW = _("As in the code")


class Line(NamedTuple):
    field: forms.BoundField
    code: str
    overridden: bool


def spelled(name: str, value: Any) -> str:
    """A field's value as it would be typed."""
    if isinstance(value, bool):
        return str(_("on") if value else _("off"))
    if value in (None, (), []):
        return str(_("none"))
    reader = text_field(name)
    return str(reader().prepare_value(value) if reader else value)


def values_of(policy: Policy) -> dict[str, Any]:
    """A policy under the names of the row's fields."""
    breaker = {f"breaker_{name}": value for name, value in vars(policy.breaker or Breaker()).items()}
    return vars(policy) | breaker | {"breaker": policy.breaker is not None}


def _form_field(field: Any, **options: Any) -> forms.Field | None:
    if reader := text_field(field.name):
        return reader(label=capfirst(field.verbose_name))
    made: Any = field.formfield(**options)
    if field.name == "breaker":
        made.widget.choices = [("unknown", _FOLLOW), ("true", _("on")), ("false", _("off"))]
    elif field.choices:
        made.choices = [("", _FOLLOW), *field.choices]
    return cast(forms.Field, made)


class PolicyForm(forms.ModelForm):  # type: ignore[type-arg]
    opened_with = Json(widget=forms.HiddenInput)

    class Meta:
        model = RetryPolicy
        fields = ("name", *FIELDS)
        formfield_callback = _form_field

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._code = values_of(self.instance.code_policy() if self.instance.name else DEFAULTS)
        self._saved = overrides(self.instance)
        self.initial["opened_with"] = json.dumps(self._saved)
        if self.instance.name:
            del self.fields["name"]
        for helps in SECTIONS.values():
            for name, help_text in helps.items():
                self.fields[name].help_text = help_text

    @property
    def seen(self) -> dict[str, Any]:
        """The overrides as they were when the page was opened."""
        seen = self.cleaned_data["opened_with"]
        return seen if isinstance(seen, dict) else self._saved

    def edits(self) -> dict[str, Any]:
        """The fields that this person changed. The others may have been changed by somebody else."""
        return {
            name: value for name, value in overrides(self.instance).items() if value != self.seen.get(name)
        }

    def sections(self) -> Iterator[tuple[Any, list[Line]]]:
        for title, names in SECTIONS.items():
            yield title, [self._line(name) for name in names]

    def _line(self, name: str) -> Line:
        return Line(self[name], spelled(name, self._code[name]), self.initial.get(name) not in (None, "", []))
