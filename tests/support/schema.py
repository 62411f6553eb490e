"""Migrating an empty database quickly, by repeating the statements of this process's first `migrate`.

Django spends about two seconds of CPU on working those statements out, and hundreds of tests need a database.
"""

from django.conf import settings
from django.core.management import call_command
from django.db import connection

_CHANGES = ("ALTER", "CREATE", "DELETE", "DROP", "INSERT", "RENAME", "UPDATE")
_recorded = {}


def migrate():
    if connection.introspection.table_names():
        call_command("migrate", verbosity=0)
        return
    kind = repr((connection.vendor, settings.INSTALLED_APPS, settings.DATABASE_ROUTERS))
    if kind in _recorded:
        _repeat(_recorded[kind])
    else:
        _recorded[kind] = _migrate_and_record()


def _migrate_and_record():
    statements = []

    def record(execute, sql, params, many, context):
        result = execute(sql, params, many, context)
        if sql.lstrip().upper().startswith(_CHANGES):
            statements.append((sql, params))
        return result

    with connection.execute_wrapper(record):
        call_command("migrate", verbosity=0)
    return statements


def _repeat(statements):
    with connection.schema_editor(), connection.cursor() as cursor:
        for sql, params in statements:
            cursor.execute(sql, params)
