"""django-tenants, with the app in `TENANT_APPS`."""

import pytest
from django.db import connection

from django_celery_resilient.models import Job
from tests.project import journal
from tests.support.release import ReleasedStack
from tests.support.stack import eventually
from tests.tenants.tasks import awaits
from tests.worker import routed_tasks as tasks

APP, SHARED = (
    "django_celery_resilient",
    ["django_tenants", "django.contrib.contenttypes", "tests.tenants.customers"],
)


class TenantStack(ReleasedStack):
    """Only its processes have django-tenants. The test's own reads the public schema."""

    def migrate(self):
        pass

    def with_tenants(self, shared):
        database = self.config["django"]["DATABASES"]["default"]
        return self.environment_with(
            DATABASES={"default": database | {"ENGINE": "django_tenants.postgresql_backend"}},
            DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
            SHARED_APPS=shared,
            TENANT_APPS=[APP],
            INSTALLED_APPS=[*SHARED, APP],
            ROOT_URLCONF=None,
            TENANT_MODEL="customers.Customer",
            TENANT_DOMAIN_MODEL="customers.Domain",
        )


@pytest.fixture
def stack(postgres, redis, tmp_path, django_db_blocker):
    modules = [tasks, awaits.__module__]
    parts = {"broker": redis.fresh_url(), "database": postgres.create_database(), "modules": modules}
    with django_db_blocker.unblock(), TenantStack(tmp_path, "tests.tenants.site", **parts) as stack:
        yield stack
        print(stack.logs())  # Shown if the test has failed.


def schemas_with_a_ledger():
    with connection.cursor() as cursor:
        cursor.execute("SELECT schemaname FROM pg_tables WHERE tablename LIKE 'resilient%'")
        return {name for (name,) in cursor.fetchall()}


def assert_each_runs(stack, env, *names):
    stack.start_worker(env=env)
    eventually(lambda: Job.objects.filter(state="succeeded").count() == len(names))
    assert [len(journal.read(name)) for name in names] == [2] * len(names)  # Each fails once.
    assert schemas_with_a_ledger() == {"public"}


@pytest.mark.parametrize("shared", [SHARED, [*SHARED, APP]], ids=["tenant apps alone", "both"])
def test_the_jobs_that_the_release_stranded_in_a_tenants_tables_run_after_the_upgrade(stack, shared):
    env = stack.with_tenants(shared)
    stack.send("migrate", "create acme", "send acme stranded", "create zenith", "send zenith too", env=env)
    assert schemas_with_a_ledger() == {"acme", "zenith", *(["public"] if APP in shared else [])}
    stack.is_upgraded = True
    stack.send("migrate", "send acme new", "migrate", env=env)
    assert_each_runs(stack, env, "stranded", "too", "new")


def test_with_the_app_in_tenant_apps_alone_jobs_run_and_async_code_stays_in_its_tenants_schema(stack):
    stack.is_upgraded, env = True, stack.with_tenants(SHARED)
    stack.send("migrate", "create acme", "send acme new", env=env)
    assert_each_runs(stack, env, "new")
    awaits.delay("acme")
    [found] = eventually(lambda: journal.read("schemas"))
    assert (found.body, found.step) == ("acme", "acme")
