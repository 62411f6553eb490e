"""A worker that could not keep its promise does not start, and says why."""

from django.conf import settings
from django.core.management import call_command
from django.db import connection

from django_celery_resilient.models import RetryPolicy
from tests.support.servers import Postgres
from tests.support.stack import eventually
from tests.worker import fault_tasks as tasks
from tests.worker.faults import job_of


def refusal_of(worker):
    assert worker.process.wait(60) != 0
    assert "Traceback" not in worker.log
    return worker.log


def test_a_missing_app_is_named(open_stack):
    stack = open_stack(tasks)
    apps = [app for app in settings.INSTALLED_APPS if app != "django_celery_resilient"]
    worker = stack.start_worker(wait=False, env=stack.environment_with(INSTALLED_APPS=apps))
    assert 'add "django_celery_resilient" to INSTALLED_APPS' in refusal_of(worker)


def test_a_missing_migration_is_named_with_its_command(open_stack):
    stack = open_stack(tasks)
    call_command("migrate", "django_celery_resilient", "zero", verbosity=0)
    assert "manage.py migrate django_celery_resilient" in refusal_of(stack.start_worker(wait=False))


def test_a_lease_that_is_no_duration_is_named(open_stack):
    stack = open_stack(tasks)
    workers = [
        stack.start_worker(wait=False, env=stack.environment_with(CELERY_RESILIENT_LEASE=lease))
        for lease in ("soon", 0)
    ]
    assert all("CELERY_RESILIENT_LEASE" in refusal_of(worker) for worker in workers)


def test_any_other_error_in_joining_stops_the_worker_too(open_stack):
    stack = open_stack(tasks)
    with connection.cursor() as cursor:
        cursor.execute(f"DROP TABLE {RetryPolicy._meta.db_table} CASCADE")
    worker = stack.start_worker(wait=False)
    assert worker.process.wait(60) != 0
    assert "celery-resilient cannot start:\nTraceback" in worker.log


def test_a_worker_without_tracked_tasks_needs_no_ledger(open_stack):
    stack = open_stack()
    call_command("migrate", "django_celery_resilient", "zero", verbosity=0)
    assert stack.start_worker(pool="solo").alive


def test_a_worker_that_starts_before_its_database_waits_for_it(open_stack):
    with Postgres() as postgres:
        stack = open_stack(tasks, database=postgres.create_database())
        stack.stop_server(postgres)
        worker = stack.start_worker(wait=False)
        eventually(lambda: "database is away" in worker.log, timeout=60)
        postgres.start()
        job_of(tasks.quick.delay("late start"), "succeeded")


def test_the_eventlet_pool_is_refused_with_the_reason(open_stack):
    worker = open_stack(tasks).start_worker(pool="eventlet", wait=False)
    assert "the eventlet pool is not supported. On it a timeout cannot stop a body" in refusal_of(worker)
