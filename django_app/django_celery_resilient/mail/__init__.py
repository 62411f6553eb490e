"""E-mail to `ADMINS` about each new kind of dead letter and each breaker that opens.

A failing job sends nothing itself. Workers poll for unsent alerts, and one of them sends the mail.
"""

from django_celery_resilient.mail.sender import NEXT_DUE, attend, is_wanted

__all__ = ["NEXT_DUE", "attend", "is_wanted"]
