"""Finding a lane's next tenants reads no backlog, although PostgreSQL's statistics have never seen one."""

from django.db import connection as default

from celery_resilient.core.lanes import Lane
from celery_resilient.core.states import State
from django_celery_resilient.ledger import connection
from django_celery_resilient.ledger.groups import Groups
from django_celery_resilient.models import Job
from tests.chaos.workloads import flow_control as work

_READ = """SELECT SUM(pg_stat_get_xact_tuples_returned(indexrelid))
    + pg_stat_get_xact_tuples_returned('resilient_job'::regclass)
    FROM pg_index WHERE indrelid = 'resilient_job'::regclass"""


def test_a_look_at_a_lane_reads_a_few_rows_of_a_sudden_backlog(open_stack):
    open_stack(work)
    work.slots.delay("noisy", 0)
    copied = ", ".join(f'"{field.column}"' for field in Job._meta.fields if not field.primary_key)
    with default.cursor() as cursor:
        cursor.execute("ALTER TABLE resilient_job SET (autovacuum_enabled = false); ANALYZE resilient_job")
        cursor.execute(
            f"INSERT INTO resilient_job (id, {copied}) "
            f"SELECT gen_random_uuid(), {copied} FROM resilient_job, generate_series(1, 3000)"
        )
    work.slots.delay("quiet", 1)
    quiet = Job.objects.get(tenant="quiet")
    lane = Lane(State.QUEUED, quiet.lane, quiet.app, quiet.queue, quiet.task_name, 0, False, quiet.policy)

    with connection.shared.session() as db, db.atomic():
        groups = Groups(db, lane)
        oldest = groups.oldest(groups.tenants("", 10), 1)
        [read] = db.execute(_READ).fetchone()

    assert (len(oldest), oldest[quiet.tenant_key]) == (2, [quiet.pk.hex])
    assert read < 50
