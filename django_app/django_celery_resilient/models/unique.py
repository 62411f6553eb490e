"""What keeps a unique task to one job for each key."""

from django.db import models

from django_celery_resilient.models.job import Job


class UniqueKey(models.Model):
    """The one job of a key that has started, and the one that has not.

    A reference counts only while its job is unfinished, so the end of a job frees the key with no write here.
    """

    id = models.CharField(primary_key=True, max_length=32)
    started = models.UUIDField(null=True)
    waiting = models.UUIDField(null=True)

    class Meta:
        db_table = "resilient_unique_key"
        default_permissions = ()

    def __str__(self) -> str:
        return self.id


class Duplicates(models.Model):
    """How many calls a job absorbed, or which job absorbed it.

    It is apart from the job's row, which an atomic step may keep locked while callers count.
    """

    job = models.OneToOneField(
        Job, models.DO_NOTHING, primary_key=True, db_constraint=False, related_name="duplicates"
    )
    absorbed = models.BigIntegerField(default=0)
    absorbed_by = models.UUIDField(null=True)

    class Meta:
        db_table = "resilient_duplicates"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.pk)
