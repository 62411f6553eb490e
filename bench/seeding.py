"""Filling the ledger with many jobs without sending each."""

from dataclasses import replace

from celery.utils.functional import chunks
from django.db import connection

from celery_resilient.core.identity import new_id
from celery_resilient.core.states import State
from celery_resilient.ledger import ledger
from celery_resilient.sending.interception import intercept
from celery_resilient.sending.on_commit import new_job
from django_celery_resilient import models


def park(task, args, count, due_at, /, **fields):
    """Store `count` jobs of the same call, all due at one time, and then give them `fields`."""
    [intercepted] = intercept(task, args, {}, {"ignore_result": True})[1].messages
    new = new_job(task, intercepted)._replace(state=State.WAITING, due_at=due_at)
    ids = [new_id() for _ in range(1 if connection.vendor == "postgresql" else count)]
    with ledger().storage.atomic(), ledger().storage.joined():
        for batch in chunks(iter(ids[:count]), 500):
            ledger().jobs.insert([new._replace(job=replace(new.job, id=each)) for each in batch])
            models.Job.objects.filter(pk__in=batch).update(**fields)
        if count > len(ids):
            _copy(ids[0], count - 1)


def _copy(job_id, count):
    """PostgreSQL makes the copies itself, many times faster."""
    columns = ", ".join(f'"{field.column}"' for field in models.Job._meta.fields if not field.primary_key)
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO resilient_job (id, {columns}) SELECT gen_random_uuid(), {columns} "
            "FROM resilient_job, generate_series(1, %s) WHERE id = %s",
            [count, job_id],
        )
        cursor.execute("ANALYZE resilient_job")
