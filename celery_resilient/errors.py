"""The exceptions that tasks raise and catch."""

from celery_resilient.durations import Duration, seconds


class TransientError(Exception):
    """Raise it to say that a later attempt may succeed.

    `retry_after` is the least time to wait, as an HTTP `Retry-After` would say it.
    """

    def __init__(self, msg: str = "", retry_after: Duration | None = None) -> None:
        super().__init__(msg)
        self.retry_after = None if retry_after is None else seconds(retry_after, "retry_after")


class PermanentError(Exception):
    """Raise it to say that no later attempt can succeed."""
