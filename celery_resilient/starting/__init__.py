"""Ways to start work beyond `delay`."""

from celery import Task


class Starting(Task):
    """The part of `TrackedTask` that starts jobs."""
