"""What a worker or a caller needs to know of the database itself."""

from contextlib import AbstractContextManager
from functools import cache

from celery.exceptions import ImproperlyConfigured
from django.db import connections, transaction
from django.db.migrations.loader import MigrationLoader

from django_celery_resilient.conf import lease
from django_celery_resilient.ledger.connection import joined, session, shared, write_alias
from django_celery_resilient.models import Job

__all__ = ["alias", "atomic", "capacity", "joined", "lease", "open_transactions", "rest", "verify"]

_LARGEST_STATEMENT = 1_000_000_000
_BESIDE_THE_VALUE = 200_000


def verify() -> None:
    app = Job._meta.app_label
    with session() as db:
        db.execute("SELECT 1")
        if Job._meta.db_table in db.connection.introspection.table_names():
            loader = MigrationLoader(db.connection)
            if all(leaf in loader.applied_migrations for leaf in loader.graph.leaf_nodes(app)):
                return
    raise ImproperlyConfigured(
        f"The ledger is not migrated. Run `manage.py migrate {app} --database {write_alias()}`."
    )


def atomic() -> AbstractContextManager[object]:
    return transaction.atomic(write_alias())


@cache
def capacity() -> int:
    with session() as db:
        is_mysql = db.vendor == "mysql"
        statement = (
            db.execute("SELECT @@max_allowed_packet").fetchone()[0] if is_mysql else _LARGEST_STATEMENT
        )
    return int(statement - _BESIDE_THE_VALUE) // 2  # A driver may send each byte as two.


def rest() -> None:
    shared.close()


def open_transactions() -> list[str]:
    return [
        connection.alias
        for connection in connections.all(initialized_only=True)
        # The transaction in which Django wraps a test is not the user's.
        if any(not getattr(block, "_from_testcase", False) for block in connection.atomic_blocks)
    ]


def alias() -> str:
    return write_alias()
