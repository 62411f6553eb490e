"""PostgreSQL drivers, by SQLSTATE."""

import re

from celery_resilient.classify.attributes import message_contains, read
from celery_resilient.classify.rules import PERMANENT, TIMEOUT, TRANSIENT, Family, Match

_STATES = {
    "08": TRANSIENT,  # any connection exception
    "25006": TRANSIENT,  # read-only, as after a failover
    "25P03": TRANSIENT,  # dropped for idling in a transaction
    "25P04": TIMEOUT,  # transaction_timeout
    "40001": TRANSIENT,  # serialization failure
    "40P01": TRANSIENT,  # deadlock
    "53000": TRANSIENT,  # insufficient resources
    "53100": TRANSIENT,  # disk full, which temporary files often cause
    "53200": TRANSIENT,  # out of memory
    "53300": TRANSIENT,  # too many connections
    "55P03": TRANSIENT,  # lock not available
    "57014": TIMEOUT,  # statement_timeout, or cancelled
    "57P01": TRANSIENT,  # shutting down
    "57P02": TRANSIENT,  # crashed
    "57P03": TRANSIENT,  # starting up
    "57P05": TRANSIENT,  # dropped for idling
}
_LOGIN_FAILURES = (
    "authentication failed",
    "no password supplied",
    "pg_hba.conf",
    "does not exist",
    "not permitted to log in",
    "permission denied for database",
    "certificate verify failed",
    "does not match host name",
)


def _by_sqlstate(error: BaseException) -> Match | None:
    state = read(error, "sqlstate") or read(error, "pgcode")
    if not isinstance(state, str) or not re.fullmatch(r"[0-9A-Z]{5}", state):
        return None
    return (_STATES.get(state) or _STATES.get(state[:2], PERMANENT)).with_subject(f"SQLSTATE {state}")


def _operational(error: BaseException) -> Match:
    """Match by SQLSTATE. libpq gives none for a failed connect, so then the message decides."""
    if match := _by_sqlstate(error):
        return match
    if message_contains(error, *_LOGIN_FAILURES):
        return PERMANENT.with_subject("A refused login")
    return TRANSIENT.with_subject("A failed connection")


def _closed(error: BaseException) -> Match | None:
    lost = message_contains(
        error, "connection already closed", "connection is closed", "server closed the connection"
    )
    return TRANSIENT.with_subject("A lost connection") if lost else None


FAMILIES = (
    Family(
        "PostgreSQL",
        ("psycopg", "psycopg2", "asyncpg"),
        {
            "OperationalError": _operational,
            "DatabaseError": lambda error: _by_sqlstate(error) or _closed(error),
            "InterfaceError": _closed,
            "PostgresError": _by_sqlstate,
        },
    ),
)
