"""Chords whose bodies have yet to be sent, and their members' returns."""

from django.db import models

from celery_resilient.core.text import LONGEST_LABEL
from django_celery_resilient.models.job import Job


class Chord(models.Model):
    """A chord of which a member has returned. It is deleted once its body has been sent."""

    group_id = models.CharField(max_length=LONGEST_LABEL, primary_key=True)
    size = models.IntegerField(db_default=0)  # 0 until a member has brought it
    recorded = models.IntegerField(db_default=0)  # how many of its parts are
    header = models.TextField(blank=True)  # once a member has failed: what the backend knew of the members
    updated_at = models.DateTimeField(db_index=True)

    class Meta:
        db_table = "resilient_chord"
        default_permissions = ()

    def __str__(self) -> str:
        return self.group_id


class ChordPart(models.Model):
    """A member's return to its chord, kept so that it counts once and can be amended by a replay."""

    pk = models.CompositePrimaryKey("group_id", "task_id")
    group_id = models.CharField(max_length=LONGEST_LABEL)
    task_id = models.CharField(max_length=LONGEST_LABEL)
    job = models.ForeignKey(Job, models.DO_NOTHING, db_constraint=False, related_name="+")
    failed = models.BooleanField(db_default=False)  # the backend counted it as a failure
    header = models.TextField(null=True, blank=True)  # `Chord.header`, as 0.1.0 kept it in each failed part
    closed = models.BooleanField(db_default=False)  # the chord's body has been sent

    # While the next two hold its return, the part outlives its job.
    recorded = models.BooleanField(db_default=False)
    position = models.IntegerField(null=True, blank=True)
    value = models.BinaryField(null=True)  # its serialised result; NULL if it failed

    class Meta:
        db_table = "resilient_chord_part"
        default_permissions = ()

    def __str__(self) -> str:
        return self.task_id

    @property
    def has_failed(self) -> bool:
        return self.failed or self.header is not None
