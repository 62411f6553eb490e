from asgiref.sync import sync_to_async
from celery import shared_task
from django.db import connection

from celery_resilient import ResilientTask, step
from tests.project.journal import note


class InTenantsSchema(ResilientTask):
    def __call__(self, schema):
        from django_tenants.utils import schema_context

        with schema_context(schema):
            return super().__call__(schema)


@sync_to_async
def current_schema():
    with connection.cursor() as cursor:
        cursor.execute("SELECT current_schema()")
        return cursor.fetchone()[0]


@shared_task(base=InTenantsSchema)
async def awaits(schema):
    note("schemas", body=await current_schema(), step=await step.arun("look", current_schema))
