"""Policies as people tune them in the admin."""

from collections.abc import Iterable
from dataclasses import fields
from datetime import timedelta
from typing import Any, ClassVar

from django.core.exceptions import ValidationError
from django.db import models
from django.utils.translation import gettext_lazy as _

from celery_resilient import policy as policies
from celery_resilient.policy import LONGEST_NAME, Breaker, Policy, PolicyError
from django_celery_resilient.models.counter import WatchedQuerySet, watched

POLICY_FIELDS = tuple(field.name for field in fields(Policy) if field.name not in ("name", "breaker"))
BREAKER_FIELDS = tuple(field.name for field in fields(Breaker))


def _duration(label: Any) -> "models.DurationField[timedelta | None, timedelta | None]":
    return models.DurationField(label, null=True, blank=True)


def _choice(label: Any, values: Iterable[str]) -> "models.CharField[str, str]":
    return models.CharField(label, max_length=16, blank=True, choices=[(value, value) for value in values])


@watched
class RetryPolicy(models.Model):
    """A sparse override of the `Policy` of the same name: a blank field follows the code."""

    name = models.CharField(_("name"), max_length=LONGEST_NAME, unique=True)
    max_attempts = models.PositiveIntegerField(_("max attempts"), null=True, blank=True)
    backoff = _choice(_("backoff"), policies.BACKOFFS)
    delay = _duration(_("delay"))
    multiplier = models.FloatField(_("multiplier"), null=True, blank=True)
    max_delay = _duration(_("max delay"))
    delays = models.JSONField(_("delays"), null=True, blank=True)  # seconds
    jitter = _choice(_("jitter"), policies.JITTERS)
    timeout = _duration(_("timeout"))
    on_timeout = _choice(_("on timeout"), policies.REACTIONS)
    deadline = _duration(_("deadline"))
    retry_on = models.JSONField(_("retry on"), null=True, blank=True)  # dotted names
    fail_on = models.JSONField(_("fail on"), null=True, blank=True)
    on_unknown = _choice(_("on unknown error"), policies.REACTIONS)
    max_crashes = models.PositiveIntegerField(_("max crashes"), null=True, blank=True)
    breaker = models.BooleanField(_("breaker"), null=True, blank=True)  # False switches the code's off
    breaker_failures = models.PositiveIntegerField(_("failures"), null=True, blank=True)
    breaker_cooldown = _duration(_("cooldown"))
    breaker_max_cooldown = _duration(_("max cooldown"))
    max_concurrency = models.PositiveIntegerField(_("max concurrency"), null=True, blank=True)
    tenant_concurrency = models.PositiveIntegerField(_("tenant concurrency"), null=True, blank=True)
    max_rate = models.CharField(_("max rate"), max_length=32, null=True, blank=True)
    tenant_rate = models.CharField(_("tenant rate"), max_length=32, null=True, blank=True)
    after_dead_letter = models.CharField(
        _("after a dead letter"),
        max_length=16,
        blank=True,
        db_default="",
        default="",
        choices=[(value, value) for value in policies.AFTER_DEAD_LETTER],
    )
    release_per_second = models.FloatField(_("release per second"), null=True, blank=True)
    keep_succeeded = _duration(_("keep succeeded"))

    # What the code said when a worker last started, for an admin that does not import that code.
    declared = models.JSONField(null=True, blank=True, editable=False)
    tasks = models.JSONField(default=list, blank=True, editable=False)

    objects: ClassVar[models.Manager["RetryPolicy"]] = WatchedQuerySet.as_manager()

    class Meta:
        db_table = "resilient_retry_policy"
        ordering = ("name",)
        verbose_name = _("retry policy")
        verbose_name_plural = _("retry policies")
        default_permissions = ("view", "change")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Durations are seconds or `timedelta` here too, as they are in `Policy`.
        super().__init__(*args, **{name: self._as_stored(name, value) for name, value in kwargs.items()})

    def __str__(self) -> str:
        return self.name

    def save(self, *args: Any, **kwargs: Any) -> None:
        for field in self._meta.concrete_fields:
            setattr(self, field.attname, self._as_stored(field.name, getattr(self, field.attname)))
        super().save(*args, **kwargs)

    def code_policy(self) -> Policy:
        """What the job would get with every field blank."""
        if not self.declared or self.name in policies.declared():
            return policies.resolve(self.name)
        breaker = self.declared["breaker"] and Breaker(**self.declared["breaker"])
        return policies.DEFAULTS.override(**self.declared | {"breaker": breaker})

    def applied_to(self, policy: Policy) -> Policy:
        """The policy with this row's fields on top. Raises `PolicyError` if they do not fit together."""
        return policy.override(**self._filled(POLICY_FIELDS), breaker=self._breaker_over(policy.breaker))

    def clean(self) -> None:
        if not self.name:
            return  # The field's own check has said so.
        try:
            self.applied_to(self.code_policy())
        except PolicyError as error:
            field = f"breaker_{error.field}" if error.field in BREAKER_FIELDS else error.field
            raise ValidationError({field: str(error)}) from None

    def _breaker_over(self, breaker: Breaker | None) -> Breaker | None:
        changes = self._filled(BREAKER_FIELDS, prefix="breaker_")
        if self.breaker is False or not (breaker or self.breaker or changes):
            return None
        return Breaker(**vars(breaker or Breaker()) | changes)

    def _filled(self, names: Iterable[str], prefix: str = "") -> dict[str, Any]:
        values = {name: getattr(self, prefix + name) for name in names}
        return {name: value for name, value in values.items() if value not in (None, "", [])}

    @staticmethod
    def _as_stored(name: str, value: object) -> object:
        field = getattr(getattr(RetryPolicy, name, None), "field", None)
        is_duration = isinstance(field, models.DurationField)
        return timedelta(seconds=value) if is_duration and isinstance(value, int | float) else value
