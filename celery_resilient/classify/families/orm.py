"""Django and SQLAlchemy. Their `OperationalError` has no rule, so the wrapped driver error decides."""

from celery_resilient.classify.attributes import read
from celery_resilient.classify.finding import Verdict
from celery_resilient.classify.rules import CONNECTION_FAILED, TRANSIENT, Family, Match

# Drivers use these classes for some transient errors too, so the driver's code always wins.
_REJECTED = Match(Verdict.PERMANENT, overridden_by=frozenset(Verdict))
_DB_API = dict.fromkeys(("IntegrityError", "DataError", "ProgrammingError", "NotSupportedError"), _REJECTED)


def _invalidated(error: BaseException) -> Match | None:
    return (
        CONNECTION_FAILED.with_subject("A lost connection") if read(error, "connection_invalidated") else None
    )


FAMILIES = (
    Family("Django", ("django.db",), _DB_API),
    Family(
        "SQLAlchemy",
        ("sqlalchemy",),
        # Its TimeoutError is a wait for the pool: nothing was sent.
        {**_DB_API, "DBAPIError": _invalidated, "TimeoutError": TRANSIENT, "DisconnectionError": TRANSIENT},
    ),
)
