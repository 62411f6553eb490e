"""The app's settings, read when they are used."""

from datetime import timedelta

from django.conf import settings

from celery_resilient.durations import seconds

KEEP_CLOSED = timedelta(days=30).total_seconds()
"""How long closed letters and cancelled jobs stay."""


def lease() -> float:
    """Seconds without a heartbeat after which a worker counts as dead."""
    return seconds(getattr(settings, "CELERY_RESILIENT_LEASE", 20), "CELERY_RESILIENT_LEASE")
