"""SQLite, by result code: a locked database and a missing column share one class."""

from celery_resilient.classify.attributes import read
from celery_resilient.classify.rules import PERMANENT, TRANSIENT, Family, Match

_BUSY, _LOCKED = 5, 6


def _by_code(error: BaseException) -> Match | None:
    code = read(error, "sqlite_errorcode")
    if code is None:
        return None
    # An extended code keeps its primary code in the low byte.
    match = TRANSIENT if code & 0xFF in (_BUSY, _LOCKED) else PERMANENT
    return match.with_subject(read(error, "sqlite_errorname"))


FAMILIES = (Family("SQLite", ("sqlite3",), {"Error": _by_code}),)
