"""What a worker or a caller needs to know of the database itself."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

import django.db.transaction
from celery.exceptions import ImproperlyConfigured
from django.db import connections
from django.db.migrations.loader import MigrationLoader

from django_celery_resilient.conf import lease
from django_celery_resilient.ledger import support
from django_celery_resilient.ledger.connection import (
    has_own_connections,
    joined,
    session,
    shared,
    use_own_connections,
    write_alias,
)
from django_celery_resilient.models import Job

__all__ = [
    "alias",
    "atomic",
    "capacity",
    "close_idle",
    "fits",
    "has_own_connections",
    "is_configured",
    "joined",
    "lease",
    "open_transactions",
    "transaction",
    "use_own_connections",
    "verify",
]

_LARGEST_STATEMENT = 1_000_000_000
_BESIDE_THE_VALUE = 200_000
_FITS_ANY_DATABASE = 100_000


def is_configured() -> bool:
    return support.is_configured(connections[write_alias()])


def verify() -> None:
    app = Job._meta.app_label
    support.require_vendor(connections[write_alias()])
    with session() as db:
        db.execute("SELECT 1")
        support.require_features(db.connection)
        if Job._meta.db_table in db.connection.introspection.table_names():
            loader = MigrationLoader(db.connection)
            if all(leaf in loader.applied_migrations for leaf in loader.graph.leaf_nodes(app)):
                _require_tables(db.connection.introspection.table_names())
                return
    raise ImproperlyConfigured(
        f"The ledger is not migrated. Run `manage.py migrate {app} --database {write_alias()}`."
    )


def _require_tables(tables: list[str]) -> None:
    """Raise `LookupError` if one of the ledger's tables is missing.

    A running worker waits for a table that has gone, as in a restore.

    One that starts without it says so.
    """
    expected = {model._meta.db_table for model in Job._meta.app_config.get_models()}
    if missing := sorted(expected - set(tables)):
        raise LookupError(f"the ledger is migrated, but its database lacks the table {missing[0]}")


def atomic() -> AbstractContextManager[object]:
    return django.db.transaction.atomic(write_alias())


@contextmanager
def transaction() -> Iterator[None]:
    with session() as db, db.atomic():
        yield


def fits(size: int) -> bool:
    return size < _FITS_ANY_DATABASE or size <= capacity()


def capacity() -> int:
    database = connections.settings[write_alias()]
    return _capacity_of(database["HOST"], database["PORT"])


@cache
def _capacity_of(*_server: object) -> int:
    with session() as db:
        is_mysql = db.vendor == "mysql"
        statement = (
            db.execute("SELECT @@max_allowed_packet").fetchone()[0] if is_mysql else _LARGEST_STATEMENT
        )
    return int(statement - _BESIDE_THE_VALUE) // 2  # A driver may send each byte as two.


def close_idle() -> None:
    shared.close()


def open_transactions() -> list[str]:
    return [
        connection.alias
        for connection in connections.all(initialized_only=True)
        # The transaction in which Django wraps a test is not the user's.
        if any(not getattr(block, "_from_testcase", False) for block in connection.atomic_blocks)
        or (connection.connection and not connection.autocommit and not connection.in_atomic_block)
    ]


def alias() -> str:
    return write_alias()
