"""What the project's admins have been told by e-mail."""

from django.db import models


class SentAlert(models.Model):
    """A kind of dead letter, a line or a breaker that a mail has named. One more row is the mailer's own."""

    PLACE = "place"

    topic = models.CharField(
        primary_key=True, max_length=16
    )  # the letters' kind, the line, or the breaker's id
    noted_at = models.DateTimeField()  # of the place: all that happened before it has been looked at
    due_at = models.DateTimeField(null=True, blank=True)  # of the place: no worker looks again before it

    class Meta:
        db_table = "resilient_sent_alert"
        default_permissions = ()

    def __str__(self) -> str:
        return self.topic
