"""E-mail to `ADMINS` about each new kind of dead letter, breaker that opens and queue with no worker.

A failing job sends nothing itself. Workers poll for unsent alerts, and one of them sends the mail.
"""

from django_celery_resilient.mail.sender import NEXT_DUE, QUEUES_NEXT_DUE, attend, is_wanted, look_at_queues

__all__ = ["NEXT_DUE", "QUEUES_NEXT_DUE", "attend", "is_wanted", "look_at_queues"]
