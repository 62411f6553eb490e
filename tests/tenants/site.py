"""Runs in a project that has django-tenants, on the release or on this code. Each argument is a command."""

import sys

import django
from django.core.management import call_command
from django.db import connection, transaction

from tests.project.app import app

django.setup()

from django_tenants.utils import schema_context  # noqa: E402

from tests.tenants.customers.models import Customer, Domain  # noqa: E402
from tests.worker import routed_tasks as tasks  # noqa: E402


def migrate():
    if Customer._meta.db_table not in connection.introspection.table_names():
        with connection.schema_editor() as editor:
            editor.create_model(Customer)
            editor.create_model(Domain)
    call_command("migrate_schemas", verbosity=0)


def create(schema):
    Customer(schema_name=schema).save(verbosity=0)


def send(schema, name):
    with schema_context(schema), transaction.atomic():
        tasks.resilient.apply_async_on_commit((name, 1), countdown=1)


if __name__ == "__main__":
    app.set_default()
    for command in sys.argv[1:]:
        name, *arguments = command.split()
        globals()[name](*arguments)
