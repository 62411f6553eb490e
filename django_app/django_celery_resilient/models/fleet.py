"""The workers, and counts of what they did."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from celery_resilient.core.text import LONGEST_LABEL
from celery_resilient.policy import LONGEST_NAME
from django_celery_resilient import times


class DatabaseEpoch(models.Func):
    """Seconds since the epoch on the database's clock, whatever its time zone."""

    output_field = models.FloatField()
    template = "CAST(EXTRACT(EPOCH FROM CLOCK_TIMESTAMP()) AS DOUBLE PRECISION)"

    def as_mysql(self, *_args: object) -> tuple[str, tuple[()]]:
        return "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6)", ()

    def as_sqlite(self, *_args: object, **_kwargs: object) -> tuple[str, tuple[()]]:
        return "((JULIANDAY('now') - 2440587.5) * 86400)", ()


ALIVE = models.Q(lease_ends__gt=DatabaseEpoch())
"""Filters the workers whose leases still run."""


class Worker(models.Model):
    """One boot of a worker."""

    id = models.CharField(primary_key=True, max_length=32)
    app = models.CharField(_("Celery app"), max_length=LONGEST_LABEL)
    hostname = models.CharField(_("name"), max_length=LONGEST_LABEL)
    slots = models.IntegerField(_("concurrency"))
    queues = models.JSONField(_("queues"), default=list)
    tasks = models.JSONField(default=list)
    key_ids = models.JSONField(null=True)  # of its encryption keys
    started_at = models.DateTimeField(_("started"))
    active_at = models.DateTimeField(null=True)  # when it last showed that it can do work
    seen_at = models.DateTimeField(_("last heartbeat"))
    lease_ends = models.FloatField()  # by `DatabaseEpoch`

    class Meta:
        db_table = "resilient_worker"
        default_permissions = ()

    def __str__(self) -> str:
        return self.hostname

    @property
    def inactive_for(self) -> float:
        """Seconds for which it had done nothing, as of its last heartbeat."""
        return times.epoch(self.seen_at) - times.epoch(self.active_at or self.seen_at)


class Overview(Worker):
    """Gives the overview its place in the admin's menu, which lists only models."""

    class Meta:
        proxy = True
        verbose_name = verbose_name_plural = _("overview")
        default_permissions = ()


class ServedQueue(models.Model):
    """A queue that a worker with this package has served at some time."""

    id = models.CharField(primary_key=True, max_length=16)  # a digest of the other two
    app = models.CharField(max_length=LONGEST_LABEL)
    name = models.CharField(max_length=LONGEST_LABEL)

    class Meta:
        db_table = "resilient_served_queue"
        default_permissions = ()

    def __str__(self) -> str:
        return self.name


class MinuteStats(models.Model):
    """One minute of one policy's outcomes."""

    COUNTS = ("succeeded", "retried", "timed_out", "died")

    pk = models.CompositePrimaryKey("minute", "policy")
    minute = models.BigIntegerField()  # since the epoch
    policy = models.CharField(max_length=LONGEST_NAME, blank=True)
    succeeded = models.BigIntegerField(default=0)
    retried = models.BigIntegerField(default=0)
    timed_out = models.BigIntegerField(default=0)
    died = models.BigIntegerField(default=0)
    dropped = models.BigIntegerField(db_default=0)  # duplicates of unique jobs, which make no attempt

    class Meta:
        db_table = "resilient_minute_stats"
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.policy} at minute {self.minute}"
