"""The exceptions that tasks raise and catch."""

from celery_resilient.core.durations import Duration, seconds


class TransientError(Exception):
    """Raise it to say that a later attempt may succeed.

    `retry_after` is the least time to wait, as an HTTP `Retry-After` would say it.
    """

    def __init__(self, msg: str = "", retry_after: Duration | None = None) -> None:
        super().__init__(msg)
        self.retry_after = None if retry_after is None else seconds(retry_after, "retry_after")


class PermanentError(Exception):
    """Raise it to say that no later attempt can succeed."""


class TimedOut(TimeoutError):
    """An attempt ran past its policy's `timeout`, or past the job's `deadline`."""


class GaveUp(Exception):
    """The final error of a job that died with no error of its own, as when its deadline passed in a wait."""


class StepFailed(Exception):
    """A step failed for good. The body may catch it and compensate.

    It is raised again from the saved outcome when the job resumes. Only the first time is the step's
    own error its `__cause__`, so decide by `error_type`, which is that error's dotted name.
    """

    def __init__(
        self, key: str, error_type: str = "", message: str = "", reason: str = "permanent", why: str = ""
    ) -> None:
        super().__init__(key, error_type, message, reason, why)
        self.key, self.error_type, self.message, self.reason, self.why = key, error_type, message, reason, why

    def __str__(self) -> str:
        return f"step {self.key!r} failed: " + ": ".join(filter(None, (self.error_type, self.message)))


class Cancelled(BaseException):
    """The job was cancelled, or has reached its deadline. The body may catch it and compensate.

    It is raised by the step `key`, on every resume. `reason` is "cancelled" or "deadline".
    """

    def __init__(self, key: str = "", reason: str = "cancelled", why: str = "the job was cancelled") -> None:
        super().__init__(key, reason, why)
        self.key, self.reason, self.why = key, reason, why

    def __str__(self) -> str:
        return f"stopped at step {self.key!r}: {self.why}"


class StepError(Exception):
    """A step is used in a way that cannot work. The message names the step and the fix."""
