"""Work on more jobs than a web request should touch."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from celery_resilient.core.text import LONGEST_LABEL
from django_celery_resilient import times
from django_celery_resilient.models.letter import DeadLetter


class ReplayBatch(models.Model):
    """A replay of all that matches some filters, or another action on it, which the workers carry out."""

    class Action(models.TextChoices):
        REPLAY = "replay", _("Replay")
        DISCARD = "discard", _("Discard")
        RUN_NOW = "run_now", _("Run now")
        POSTPONE = "postpone", _("Postpone")
        CANCEL = "cancel", _("Cancel")

    class Status(models.TextChoices):
        TRYING = "trying", _("Trying a few first")
        RUNNING = "running", _("Running")
        DONE = "done", _("Done")
        STOPPED = "stopped", _("Stopped")
        HALTED = "halted", _("Stopped itself")

    action = models.CharField(_("action"), max_length=12, choices=Action, default=Action.REPLAY)
    filters = models.JSONField(_("filters"), default=dict)
    as_of = models.DateTimeField(_("counted at"))  # what came later is not part of it
    options = models.JSONField(default=dict)  # the action's keyword arguments
    per_second = models.FloatField(_("per second"), null=True, blank=True)
    actor = models.CharField(_("started by"), max_length=LONGEST_LABEL, blank=True)

    status = models.CharField(_("status"), max_length=12, choices=Status)
    why = models.TextField(_("reason"), blank=True)  # why it stopped
    total = models.BigIntegerField(_("total"))
    done = models.BigIntegerField(_("done"), default=0)
    cursor = models.CharField(max_length=36, blank=True)  # the last primary key that it has dealt with
    canaries = models.JSONField(default=list)  # the ids of the letters that went first
    causes = models.JSONField(default=list)  # a replay's progress with each cause: see `CauseProgress`
    due_at = models.DateTimeField(null=True, blank=True, db_index=True)  # NULL once it is over
    created_at = models.DateTimeField(_("started"), default=times.now)
    finished_at = models.DateTimeField(_("finished"), null=True, blank=True)

    class Meta:
        db_table = "resilient_batch"
        ordering = ("-id",)
        verbose_name = _("batch")
        verbose_name_plural = _("batches")
        default_permissions = ("view",)

    def __str__(self) -> str:
        return f"{self.get_action_display()} #{self.pk}"

    def end(self, status: Status, why: str = "") -> None:
        self.status, self.why, self.due_at, self.finished_at = status, why, None, times.now()

    @property
    def is_active(self) -> bool:
        return self.status in (self.Status.TRYING, self.Status.RUNNING)

    @property
    def on_letters(self) -> bool:
        return self.action in (self.Action.REPLAY, self.Action.DISCARD)

    @property
    def can_continue(self) -> bool:
        return self.status in (self.Status.STOPPED, self.Status.HALTED) and self.done < self.total

    @property
    def skipped(self) -> int:
        """Of a batch that is done: the rows that had moved on by the time that it reached them."""
        return max(self.total - self.done, 0) if self.status == self.Status.DONE else 0

    @property
    def percent(self) -> int:
        return min(100 * (self.done + self.skipped) // self.total, 100) if self.total else 100


class BatchLetter(models.Model):
    """A letter that a batch has replayed."""

    batch = models.ForeignKey(ReplayBatch, models.CASCADE, db_index=False, related_name="+")
    # No constraint, since pruning deletes letters with plain SQL.
    letter = models.ForeignKey(DeadLetter, models.DO_NOTHING, db_constraint=False, related_name="+")
    kind = models.CharField(max_length=16)  # the letter's cause before the replay

    class Meta:
        db_table = "resilient_batch_letter"
        default_permissions = ()
        indexes = (models.Index(fields=["batch", "kind", "id"], name="resilient_batch_letter_kind"),)

    def __str__(self) -> str:
        return f"letter {self.letter_id} of batch {self.batch_id}"
