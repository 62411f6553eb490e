"""What the ledger costs its database, and how it copes when that is far away or cannot vacuum."""

import time
from contextlib import closing, suppress

import psutil
from django.db import connection

from bench import contenders, seeding
from bench.jobs import marks, resilient
from bench.lab import Figure, case, start_worker
from django_celery_resilient.models import Job
from tests.support.servers.base import free_port
from tests.support.stack import eventually


@case
def distance(lab):
    """jobs that succeed, with the database 2 ms away"""

    def far(lab, job, count):
        with lab.stack(resilient) as stack:
            contenders.fill(resilient.succeed, count)
            port, database = free_port(), stack.config["django"]["DATABASES"]["default"]
            stack.start("-m", "bench.delaying_proxy", str(port), str(database["PORT"]), "0.002")
            start_worker(stack, env=stack.environment_with(DATABASES={"default": database | {"PORT": port}}))
            return contenders.drain(stack, job, count)

    return contenders.race(
        lab, "succeed", 10_000, {"ourselves on loopback": (contenders.resilient, 0.7)}, {"far": far}
    )


@case
def cost(lab):
    """PostgreSQL's CPU, WAL and stored bytes for each job, sending included, and a worker's connections"""
    for name, count in (("succeed", lab.size(10_000)), ("steps", lab.size(1000)), ("die", lab.size(2000))):
        with lab.stack(resilient) as stack:
            before = _usage()
            for number in range(count):
                getattr(resilient, name).delay(number)
            start_worker(stack)
            eventually(
                lambda count=count: Job.objects.filter(state__in=("succeeded", "dead")).count() == count, 300
            )
            cpu, wal, size = ((after - first) / count for first, after in zip(before, _usage(), strict=True))
            yield Figure(
                f"{name}: CPU", 1e6 * cpu, "µs", detail=f"{wal:,.0f} bytes of WAL, {size:,.0f} stored"
            )
    with lab.stack(resilient) as stack:
        contenders.fill(resilient.succeed, count := lab.size(5000))
        start_worker(stack, concurrency=16)
        contenders.drain(stack, "succeed", count)
        clients = "SELECT COUNT(*) - 1 FROM pg_stat_activity WHERE datname = current_database()"
        yield Figure(
            "connections with 16 children", _one(f"{clients} AND backend_type = 'client backend'"), at_most=4
        )


@case(default=False)
def snapshot(lab):
    """ten minutes at full load, with an old snapshot held open so that nothing is vacuumed"""
    minute = 60 * lab.options.scale
    with lab.stack(resilient) as stack, closing(connection.copy()) as reader, reader.cursor() as cursor:
        cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT COUNT(*) FROM resilient_job")
        seeding.park(resilient.succeed, (0,), sent := 10_000, time.time())
        start_worker(stack)
        eventually(marks.count, timeout=60)
        began, rates = time.monotonic(), []
        for number in range(1, 11):
            before = marks.count()
            while time.monotonic() < began + number * minute:
                if sent - marks.count() < 10_000:
                    seeding.park(resilient.succeed, (0,), 2000, time.time())
                    sent += 2000
                time.sleep(0.1)
            rates.append((marks.count() - before) / minute)
    detail = ", ".join(f"{rate:,.0f}" for rate in rates)
    yield Figure("the last tenth over the first", rates[-1] / rates[0], "times", at_least=0.5, detail=detail)


def _usage():
    """The seconds of CPU that this run's PostgreSQL has used, its WAL position and the database's size."""
    server, seconds = psutil.Process(_one("SELECT pg_backend_pid()")).parent(), 0
    for process in (server, *server.children()):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return (
        seconds,
        float(_one("SELECT pg_current_wal_lsn() - '0/0'")),
        _one("SELECT pg_database_size(current_database())"),
    )


def _one(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]
