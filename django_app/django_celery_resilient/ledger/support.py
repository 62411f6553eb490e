"""Which databases the ledger can be on."""

from celery.exceptions import ImproperlyConfigured
from django.db.backends.base.base import BaseDatabaseWrapper

SUPPORTED = "PostgreSQL, MySQL 8.0.16 or later, MariaDB 10.6 or later, or SQLite"
_VENDORS = ("postgresql", "mysql", "sqlite")


def is_configured(connection: BaseDatabaseWrapper) -> bool:
    return bool(connection.settings_dict["ENGINE"] != "django.db.backends.dummy")


def require_vendor(connection: BaseDatabaseWrapper) -> None:
    """Raise `ImproperlyConfigured` for another kind of database. It does not connect."""
    if connection.vendor not in _VENDORS:
        raise ImproperlyConfigured(
            f"The ledger needs {SUPPORTED}, and database {connection.alias!r} has the engine "
            f"{connection.settings_dict['ENGINE']}. A router can put the ledger in a database of its own."
        )


def require_features(connection: BaseDatabaseWrapper) -> None:
    """Raise `ImproperlyConfigured` if the server lacks something that the guarantees rest on."""
    features = connection.features
    has = {
        # SQLite has one writer at a time, so there are no locked rows to pass over.
        "SKIP LOCKED": features.has_select_for_update_skip_locked or connection.vendor == "sqlite",
        "upserts": features.supports_update_conflicts,
        "check constraints": features.supports_table_check_constraints,
        "transactions": features.supports_transactions,
    }
    if lacking := [name for name, is_there in has.items() if not is_there]:
        raise ImproperlyConfigured(
            f"The ledger needs {SUPPORTED}. This {connection.display_name} lacks {' and '.join(lacking)}."
        )
