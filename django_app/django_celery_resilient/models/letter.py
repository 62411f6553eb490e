"""Dead letters: the jobs that need a person."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from celery_resilient.core.text import LONGEST_LABEL
from django_celery_resilient.models.fields import REASONS, SparseIndex, choices
from django_celery_resilient.models.job import Attempt, Failing, Job, Labelled
from django_celery_resilient.models.querysets import DeadLetterQuerySet

# The columns by which lists are filtered: see `queries.index_prefixes`.
LETTER_INDEX_PREFIX = ("status", "reason", "kind", "policy", "task_name", "queue")


class DeadLetter(Labelled, Failing):
    """A job's death. A replay that fails opens the same letter again."""

    class Status(models.TextChoices):
        OPEN = "open", _("Open")
        REPLAYING = "replaying", _("Replaying")
        RESOLVED = "resolved", _("Resolved")
        DISCARDED = "discarded", _("Discarded")

    job = models.OneToOneField(Job, models.DO_NOTHING, db_constraint=False, related_name="letter")
    status = models.CharField(_("status"), max_length=12, choices=Status, default=Status.OPEN)
    reason = models.CharField(_("reason"), max_length=16, choices=choices(REASONS))
    why = models.TextField(_("decision"))
    step = models.CharField(_("step"), max_length=LONGEST_LABEL, blank=True)  # whose failure ended the job
    kind = models.CharField(max_length=16)  # a digest of the task, the error type and the place
    errbacks_ran = models.BooleanField(default=False)
    timed_out = models.BooleanField(default=False)  # the last attempt never answered
    completed = models.BooleanField(default=False)  # the body returned; what failed came after it
    original = models.BinaryField(null=True)  # the message before its arguments were first edited
    created_at = models.DateTimeField(_("first died"))
    died_at = models.DateTimeField(_("died"))
    closed_at = models.DateTimeField(_("closed"), null=True, blank=True)

    objects = DeadLetterQuerySet.as_manager()

    class Meta:
        db_table = "resilient_dead_letter"
        verbose_name = _("dead letter")
        verbose_name_plural = _("dead letters")
        default_permissions = ("view",)
        permissions = (
            ("view_payload", _("Can view payloads and secrets")),
            ("replay_deadletter", _("Can replay dead letters, and run or postpone jobs")),
            ("edit_arguments", _("Can edit the arguments of dead letters")),
            ("discard_deadletter", _("Can discard dead letters and cancel jobs")),
            ("signal_job", _("Can send signals to jobs")),
            ("pause_jobs", _("Can pause and resume jobs, and reset breakers")),
        )
        indexes = (
            models.Index(fields=[*LETTER_INDEX_PREFIX, "died_at", "id"], name="resilient_letter_filters"),
            models.Index(
                fields=["partition", *LETTER_INDEX_PREFIX, "died_at", "id"], name="resilient_letter_partition"
            ),
            models.Index(fields=["status", "died_at"], name="resilient_letter_time"),
            models.Index(fields=["task_id"], name="resilient_letter_task_id"),
            SparseIndex(fields=["key"], name="resilient_letter_key"),
        )

    @property
    def attempts(self) -> models.QuerySet[Attempt]:
        """The job's history, oldest first."""
        return Attempt.objects.using(self._state.db).filter(job_id=self.job_id)
