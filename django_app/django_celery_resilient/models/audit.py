"""What people did."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from celery_resilient.core.text import LONGEST_LABEL
from django_celery_resilient import times
from django_celery_resilient.models.job import Job
from django_celery_resilient.models.policy import RetryPolicy


class Action(models.Model):
    """One change made by hand. An action on many jobs leaves a row for each, which outlives the job."""

    class Verb(models.TextChoices):
        REPLAY = "replay", _("Replayed")
        EDIT = "edit", _("Edited the arguments")
        DISCARD = "discard", _("Discarded")
        RUN_NOW = "run_now", _("Ran now")
        POSTPONE = "postpone", _("Postponed")
        CANCEL = "cancel", _("Cancelled")
        SIGNAL = "signal", _("Sent a signal")
        MOVE = "move", _("Moved to another queue")
        EXPORT = "export", _("Exported to the broker")
        ERASE = "erase", _("Erased")
        PRUNE = "prune", _("Pruned")
        ROTATE = "rotate", _("Rotated the encryption keys")
        REVEAL = "reveal", _("Viewed the payload")
        PAUSE = "pause", _("Paused")
        RESUME = "resume", _("Resumed")
        RESET = "reset", _("Reset the breaker")
        POLICY = "policy", _("Changed the policy")
        START_BATCH = "start_batch", _("Started a batch")
        STOP_BATCH = "stop_batch", _("Stopped a batch")
        RESUME_BATCH = "resume_batch", _("Continued a batch")

    created_at = models.DateTimeField(_("time"), default=times.now, db_index=True)
    actor = models.CharField(_("by"), max_length=LONGEST_LABEL, blank=True)
    verb = models.CharField(_("action"), max_length=12, choices=Verb)
    subject = models.CharField(_("subject"), max_length=LONGEST_LABEL, blank=True)
    job = models.ForeignKey(
        Job, models.DO_NOTHING, db_constraint=False, null=True, blank=True, related_name="actions"
    )
    note = models.TextField(_("note"), blank=True)
    details = models.JSONField(_("details"), default=dict, blank=True)  # never a payload

    class Meta:
        db_table = "resilient_action"
        ordering = ("id",)
        verbose_name = _("action")
        verbose_name_plural = _("actions")
        default_permissions = ("view",)

    def __str__(self) -> str:
        return f"{self.get_verb_display()} {self.subject}".strip()


class PolicyChange(models.Model):
    """One edit of a policy's row. Values are as `Policy` takes them, and None follows the code."""

    policy = models.ForeignKey(RetryPolicy, models.CASCADE, related_name="changes")
    created_at = models.DateTimeField(_("time"), default=times.now)
    actor = models.CharField(_("by"), max_length=LONGEST_LABEL, blank=True)
    before = models.JSONField(_("before"))  # only the fields that changed
    after = models.JSONField(_("after"))

    class Meta:
        db_table = "resilient_policy_change"
        ordering = ("-id",)
        default_permissions = ()

    def __str__(self) -> str:
        return ", ".join(self.after)


class Submission(models.Model):
    """A form that the admin has received, with its answer, so that a second click repeats only the answer."""

    id = models.CharField(primary_key=True, max_length=64)  # a keyed hash of the address and the form's data
    created_at = models.DateTimeField(default=times.now, db_index=True)
    answer = models.JSONField(null=True)  # the redirect and its messages; NULL while the request runs

    class Meta:
        db_table = "resilient_submission"
        default_permissions = ()

    def __str__(self) -> str:
        return self.id
