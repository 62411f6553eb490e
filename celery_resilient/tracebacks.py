"""Tracebacks that start at the task's own code."""

_PLUMBING = ("celery_resilient.", "celery.app.", "asyncio.")


def trim(error: BaseException) -> None:
    """Drop the frames that only lead up to the body, each of which would be formatted several times."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        entry = entry.tb_next
    error.__traceback__ = entry
