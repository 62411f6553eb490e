"""What holds jobs back: pauses and breakers."""

from typing import ClassVar

from django.db import models
from django.utils.translation import gettext_lazy as _

from celery_resilient.core.text import LONGEST_LABEL, digest, hidden
from celery_resilient.policy import LONGEST_NAME
from django_celery_resilient import times
from django_celery_resilient.models.counter import WatchedQuerySet, watched


@watched
class Pause(models.Model):
    """Holds the jobs that match all its filled fields, until its end time or until it is resumed."""

    policy = models.CharField(_("policy"), max_length=LONGEST_NAME, blank=True)
    task_name = models.CharField(_("task"), max_length=LONGEST_LABEL, blank=True)
    partition = models.CharField(_("partition"), max_length=LONGEST_LABEL, blank=True)
    note = models.TextField(_("note"), blank=True)
    # Resuming sets this to now. A worker then releases the held jobs and deletes the row.
    until = models.DateTimeField(_("until"), null=True, blank=True)
    actor = models.CharField(_("paused by"), max_length=LONGEST_LABEL, blank=True, editable=False)
    created_at = models.DateTimeField(_("since"), default=times.now, editable=False)

    objects: ClassVar[models.Manager["Pause"]] = WatchedQuerySet.as_manager()

    class Meta:
        db_table = "resilient_pause"
        verbose_name = _("pause")
        verbose_name_plural = _("pauses")
        default_permissions = ("view",)

    def __str__(self) -> str:
        scope = {"policy": self.policy, "task": self.task_name, "partition": self.partition}
        return ", ".join(f"{name} {value}" for name, value in scope.items() if value) or "all jobs"

    @property
    def gate(self) -> str:
        return f"pause:{self.pk}"

    @property
    def in_force(self) -> bool:
        return self.until is None or self.until > times.now()

    def covers(self, policy: str, task_name: str, partition: str) -> bool:
        return (
            self.policy in ("", policy)
            and self.task_name in ("", task_name)
            # It may have been made before the partition was known to be secret.
            and (self.partition in ("", partition) or hidden(self.partition) == partition)
        )


class Circuit(models.Model):
    """The fleet's breaker for one policy and partition. It gets its row at its first failure."""

    class State(models.TextChoices):
        CLOSED = "closed", _("Closed")
        OPEN = "open", _("Open")
        RECOVERING = "recovering", _("Recovering")

    id = models.CharField(primary_key=True, max_length=16)
    policy = models.CharField(_("policy"), max_length=LONGEST_NAME)
    partition = models.CharField(_("partition"), max_length=LONGEST_LABEL, blank=True)
    state = models.CharField(_("state"), max_length=12, choices=State, default=State.CLOSED)
    failures = models.JSONField(default=dict)  # job id: when it last failed
    cooldown = models.FloatField(default=0)
    probe = models.CharField(max_length=32, blank=True)  # the job that is out as the probe
    last_probe = models.CharField(max_length=32, blank=True)
    next_probe_at = models.DateTimeField(_("next probe"), null=True, blank=True)
    due_at = models.DateTimeField(null=True, blank=True, db_index=True)  # when a worker must look at it
    revision = models.BigIntegerField(default=0, db_index=True)
    changed_at = models.DateTimeField(_("since"), default=times.now)

    class Meta:
        db_table = "resilient_circuit"
        verbose_name = _("breaker")
        verbose_name_plural = _("breakers")
        default_permissions = ("view",)
        indexes = (models.Index(fields=["state", "changed_at"], name="resilient_circuit_state"),)

    def __str__(self) -> str:
        return f"{self.policy} ({self.partition})" if self.partition else self.policy

    @property
    def gate(self) -> str:
        return f"breaker:{self.pk}"

    @staticmethod
    def id_of(policy: str, partition: str) -> str:
        return digest(policy, partition)


class PrunedSuccesses(models.Model):
    """The times of successes that a breaker still counts, and whose jobs have been pruned."""

    circuit = models.CharField(primary_key=True, max_length=16)  # `Circuit.id_of`; it may have no row
    times = models.JSONField()
    updated_at = models.DateTimeField(db_index=True)

    class Meta:
        db_table = "resilient_pruned_successes"
        default_permissions = ()

    def __str__(self) -> str:
        return self.circuit
