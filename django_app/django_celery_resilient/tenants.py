"""With django-tenants, keeps the ledger in the public schema alone, wherever the settings list the app.

Workers read only that schema. A tenant's search path ends with it, so a tenant's requests write there too,
unless the tenant has tables of the same names.
"""

from typing import Any

from django.apps import AppConfig, apps
from django.db import connections, router, transaction
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.state import ProjectState
from django.db.models import AutoField
from django.db.models.signals import post_migrate, pre_migrate

from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import Action, Attempt, Job, PendingRevocation, Step

_WRITTEN_BY_REQUESTS = (Job, Attempt, Step, PendingRevocation, Action)


def install(config: AppConfig) -> None:
    if apps.is_installed("django_tenants"):
        router.routers.insert(0, PublicSchemaRouter())
        pre_migrate.connect(_create_in_public, sender=config)
        post_migrate.connect(_move_to_public, sender=config)


class PublicSchemaRouter:
    def allow_migrate(self, db: str, app_label: str, **_hints: Any) -> bool | None:
        """A tenant's tables from version 0.1 are migrated too, so that their rows can be moved."""
        if app_label != Job._meta.app_label or db != write_alias():
            return None
        connection: Any = connections[db]
        return not _is_on_a_tenant(connection) or _has_own_tables(connection)


def _create_in_public(sender: AppConfig, using: str, **_kwargs: Any) -> None:
    """Create the tables of version 0.1 in the public schema, if it has the migration's record but not them.

    That is what version 0.1 left there, with the app in `TENANT_APPS` alone.
    """
    connection: Any = connections[using]
    if using != write_alias() or _is_on_a_tenant(connection) or _has_own_tables(connection):
        return
    loader, initial = MigrationLoader(connection), (sender.label, "0001_initial")
    if initial in loader.applied_migrations:
        with connection.schema_editor() as editor:
            loader.get_migration(*initial).apply(ProjectState(), editor)


def _move_to_public(sender: AppConfig, using: str, **_kwargs: Any) -> None:
    """Move the jobs in a tenant's own tables to the public schema, and drop those tables."""
    connection: Any = connections[using]
    if not (using == write_alias() and _is_on_a_tenant(connection) and _has_own_tables(connection)):
        return
    quoted = connection.ops.quote_name
    own, public = quoted(connection.schema_name), quoted(_public_schema())
    tables = ", ".join(
        f"{own}.{quoted(model._meta.db_table)}" for model in sender.get_models() if not model._meta.proxy
    )
    with transaction.atomic(using), connection.cursor() as cursor:
        cursor.execute(f"LOCK TABLE {tables}")
        for model in _WRITTEN_BY_REQUESTS:
            fields = (field for field in model._meta.concrete_fields if not isinstance(field, AutoField))
            table, columns = quoted(model._meta.db_table), ", ".join(quoted(field.column) for field in fields)
            cursor.execute(
                f"INSERT INTO {public}.{table} ({columns}) "
                f"SELECT {columns} FROM {own}.{table} ON CONFLICT DO NOTHING"
            )
        cursor.execute(f"DROP TABLE {tables}")


def _public_schema() -> str:
    from django_tenants.utils import get_public_schema_name

    return str(get_public_schema_name())


def _is_on_a_tenant(connection: Any) -> bool:
    return getattr(connection, "schema_name", _public_schema()) != _public_schema()


def _has_own_tables(connection: Any) -> bool:
    return Job._meta.db_table in connection.introspection.table_names()
