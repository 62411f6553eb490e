"""MySQL and MariaDB drivers, by error number. Their classes mix transient and permanent errors."""

from celery_resilient.classify.attributes import message_contains, read
from celery_resilient.classify.rules import (
    CONNECTION_FAILED,
    NEVER_CONNECTED,
    PERMANENT,
    TIMEOUT,
    TRANSIENT,
    Family,
    Match,
)

_NUMBERS = {
    1020: TRANSIENT,  # the row changed since the snapshot
    1040: TRANSIENT,  # too many connections
    1047: TRANSIENT,  # a Galera node is not ready
    1053: TRANSIENT,  # shutting down
    1203: TRANSIENT,  # too many connections for this user
    1205: TRANSIENT,  # lock wait timeout, and MariaDB's NOWAIT
    1213: TRANSIENT,  # deadlock
    1226: TRANSIENT,  # the account's limit on connections, or on queries an hour
    1836: TRANSIENT,  # read-only mode, as during a failover
    1927: TRANSIENT,  # connection killed
    1969: TIMEOUT,  # MariaDB's max_statement_time
    2002: NEVER_CONNECTED,
    2003: NEVER_CONNECTED,
    2005: NEVER_CONNECTED,  # the host name did not resolve
    2006: TRANSIENT,  # the server has gone away
    2013: CONNECTION_FAILED,  # lost during a query, which a read timeout also reports
    2055: CONNECTION_FAILED,
    3024: TIMEOUT,  # MySQL's max_execution_time
    3572: TRANSIENT,  # MySQL's NOWAIT
    4031: TRANSIENT,  # dropped for idling
}
_PREVENTED_BY_OPTION = 1290


def _by_number(error: BaseException) -> Match | None:
    number = read(error, "errno") or read(error, "args", 0)
    if number == 0 and type(error).__name__ == "InterfaceError":
        return TRANSIENT.with_subject("A lost connection")
    if not isinstance(number, int) or number < 1000:
        return None
    failing_over = number == _PREVENTED_BY_OPTION and message_contains(error, "read-only", "read_only")
    return (TRANSIENT if failing_over else _NUMBERS.get(number, PERMANENT)).with_subject(
        f"MySQL error {number}"
    )


FAMILIES = (Family("MySQL", ("pymysql", "MySQLdb", "mysql.connector", "mariadb"), {"Error": _by_number}),)
