"""Celery's time limits, and this library's own errors when another error wraps them."""

from celery_resilient.classify.rules import PERMANENT, TIMEOUT, TRANSIENT, Family

FAMILIES = (
    Family(
        "Celery",
        ("billiard", "celery"),
        dict.fromkeys(("SoftTimeLimitExceeded", "TimeLimitExceeded", "TimeoutError"), TIMEOUT),
    ),
    Family("cause", ("celery_resilient",), {"TransientError": TRANSIENT, "PermanentError": PERMANENT}),
)
