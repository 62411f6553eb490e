"""What the fleet's rate limits remember."""

from django.db import models


class RateWindow(models.Model):
    """The recent starts that count against one rate, of a policy, a tenant, a breaker's ramp or a batch."""

    id = models.CharField(primary_key=True, max_length=16)
    starts = models.TextField()  # `Window.entries` as JSON
    empty_at = models.DateTimeField(db_index=True)  # when none of them counts any more

    class Meta:
        db_table = "resilient_rate_window"
        default_permissions = ()

    def __str__(self) -> str:
        return self.id
