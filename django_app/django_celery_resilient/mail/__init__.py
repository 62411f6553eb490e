"""E-mail to `ADMINS` about each new kind of dead letter and each breaker that opens.

A dying job does nothing for it. The workers' agenda sees that there is news, and one of them sends it.
"""

from django_celery_resilient.mail.rounds import NEXT_DUE, attend, is_wanted

__all__ = ["NEXT_DUE", "attend", "is_wanted"]
