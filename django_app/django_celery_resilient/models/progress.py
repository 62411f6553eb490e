"""What a job has said of its own progress."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from celery_resilient.core.text import LONGEST_LABEL


class JobProgress(models.Model):
    """A job's last call of `self.progress`.

    It is apart from the job's row, which an atomic step keeps locked for its whole transaction.
    """

    job = models.OneToOneField(
        "Job", models.DO_NOTHING, primary_key=True, db_constraint=False, related_name="reported"
    )
    done = models.BigIntegerField(_("done"))
    total = models.BigIntegerField(_("total"), null=True, blank=True)
    note = models.CharField(
        _("note"), max_length=LONGEST_LABEL, blank=True
    )  # masked whole if the job has secrets
    updated_at = models.DateTimeField(_("last change"))

    class Meta:
        db_table = "resilient_progress"
        default_permissions = ()

    def __str__(self) -> str:
        amount = f"{self.done:,}" if self.total is None else f"{self.done:,} of {self.total:,}"
        return f"{amount}: {self.note}" if self.note else amount

    @property
    def percent(self) -> int | None:
        """From 0 to 100, or None without a total."""
        if self.total is None:
            return None
        return min(100 * self.done // self.total, 100) if self.total else 100
