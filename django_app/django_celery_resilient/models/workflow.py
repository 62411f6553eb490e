"""What joins jobs into workflows: signals, sets of children, and notes that a waiting job needs a look."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from celery_resilient.core.text import LONGEST_LABEL
from celery_resilient.core.workflows import children_gate
from django_celery_resilient.models.job import Job


class Signal(models.Model):
    """A value that was sent to a job, for `step.wait_for`."""

    job = models.ForeignKey(
        Job, models.DO_NOTHING, db_constraint=False, db_index=False, related_name="signals"
    )
    name = models.CharField(_("signal"), max_length=LONGEST_LABEL)
    gate = models.CharField(max_length=32, null=True, blank=True)  # `signal_gate(name)`; NULL once received
    identity = models.CharField(
        max_length=32, null=True, blank=True
    )  # a digest of the name and the sender's id
    value = models.TextField(null=True, blank=True)  # JSON, not masked. It moves to the step that receives it
    step = models.CharField(_("received by step"), max_length=LONGEST_LABEL, blank=True)
    actor = models.CharField(_("by"), max_length=LONGEST_LABEL, blank=True)
    created_at = models.DateTimeField(_("sent"))
    received_at = models.DateTimeField(_("received"), null=True, blank=True)

    class Meta:
        db_table = "resilient_signal"
        ordering = ("id",)
        default_permissions = ()
        indexes = (models.Index(fields=["job", "gate", "id"], name="resilient_signal_pending"),)
        constraints = (models.UniqueConstraint(fields=["job", "identity"], name="resilient_signal_identity"),)

    def __str__(self) -> str:
        return self.name


class Fanout(models.Model):
    """The children of one `step.call` or `step.map`. Only a holder of the parent's row lock changes it."""

    class Status(models.TextChoices):
        OPEN = "open"
        CANCELLING = "cancelling"
        JOINED = "joined"  # The parent has the outcome.
        ABANDONED = "abandoned"  # The parent has closed or started over, and what is left is being cleared.
        CLOSED = "closed"

    id = models.UUIDField(primary_key=True)
    job = models.ForeignKey(
        Job, models.DO_NOTHING, db_constraint=False, db_index=False, related_name="fanouts"
    )
    slot = models.CharField(max_length=16)  # its step's
    step = models.CharField(max_length=LONGEST_LABEL)
    status = models.CharField(max_length=12, choices=Status, default=Status.OPEN)
    depth = models.SmallIntegerField()  # 1 for the children of a job that has no parent
    total = models.IntegerField(null=True)  # NULL until all the children are made
    concurrency = models.IntegerField(null=True)
    return_errors = models.BooleanField()
    compensates = models.BooleanField()
    keeps_results = models.BooleanField(default=False)  # a child's task has `keep_result`
    erased = models.IntegerField(default=0)  # the position below which results have been erased
    created_at = models.DateTimeField()

    class Meta:
        db_table = "resilient_fanout"
        default_permissions = ()
        indexes = (
            models.Index(fields=["job", "slot"], name="resilient_fanout_step"),
            models.Index(fields=["job", "status"], name="resilient_fanout_status"),
        )

    def __str__(self) -> str:
        return self.step

    @property
    def gate(self) -> str:
        return children_gate(self.id.hex)

    @property
    def children(self) -> models.QuerySet[Job]:
        return Job.objects.using(self._state.db).filter(fanout=self.id)


class PendingCheck(models.Model):
    """A job that a worker must look at, because a signal came, a child ended, or it was cancelled or closed.

    Writing one locks nothing, so it can be part of any transaction.
    """

    job = models.ForeignKey(Job, models.DO_NOTHING, db_constraint=False, related_name="+")
    due_at = models.DateTimeField(db_index=True)

    class Meta:
        db_table = "resilient_pending_check"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.job_id)
