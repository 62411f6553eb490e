"""What the project's admins have been told by e-mail."""

from django.db import models


class SentAlert(models.Model):
    """Something that a mail has named. Two more rows are the mailer's own."""

    PLACE = "place"
    QUEUES = "queues"  # its `due_at` is the next look for queues with no worker

    topic = models.CharField(
        primary_key=True, max_length=16
    )  # the letters' kind, the line, the breaker's id or the queue's digest
    noted_at = models.DateTimeField()  # of the place: all that happened before it has been looked at
    due_at = models.DateTimeField(null=True, blank=True)  # of the place: no worker looks again before it

    class Meta:
        db_table = "resilient_sent_alert"
        default_permissions = ()

    def __str__(self) -> str:
        return self.topic
