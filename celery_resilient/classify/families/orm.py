"""Django and SQLAlchemy. Their `OperationalError` says nothing, so the driver's error inside decides."""

from celery_resilient.classify.finding import Verdict
from celery_resilient.classify.reading import read
from celery_resilient.classify.rules import CONNECTION_FAILED, TRANSIENT, Family, Ruling

# Drivers file some passing failures under these classes too, so the driver's code always wins.
_REJECTED = Ruling(Verdict.PERMANENT, yields_to=frozenset(Verdict))
_DB_API = dict.fromkeys(("IntegrityError", "DataError", "ProgrammingError", "NotSupportedError"), _REJECTED)


def _invalidated(error: BaseException) -> Ruling | None:
    return CONNECTION_FAILED.about("A lost connection") if read(error, "connection_invalidated") else None


FAMILIES = (
    Family("Django", ("django.db",), _DB_API),
    Family(
        "SQLAlchemy",
        ("sqlalchemy",),
        # Its TimeoutError is a wait for the pool: nothing was sent.
        {**_DB_API, "DBAPIError": _invalidated, "TimeoutError": TRANSIENT, "DisconnectionError": TRANSIENT},
    ),
)
