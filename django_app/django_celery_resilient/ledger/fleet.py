"""Which workers live, and what the dead ones held."""

from collections.abc import Collection, Mapping

from django.db.models import F, Q

from celery_resilient.core import clock
from celery_resilient.core.records import State, Stray
from celery_resilient.core.text import label
from django_celery_resilient import conf, times
from django_celery_resilient.ledger import connection, pruning
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.models import Job, MinuteStats, Worker
from django_celery_resilient.models.fleet import ALIVE, DatabaseEpoch


def beat(worker: str, app: str, hostname: str, slots: int) -> None:
    with session(connection.heartbeat) as db:
        news = {"lease_ends": DatabaseEpoch() + conf.lease(), "seen_at": times.now(), "slots": slots}
        if not db.rows(Worker).filter(pk=worker).update(**news):
            db.rows(Worker).create(
                id=worker, app=app, hostname=label(hostname), started_at=times.now(), **news
            )


def strays(worker: str, app: str, *, of_the_dead: bool) -> list[Stray]:
    with session() as db:
        whose = Q(worker=worker)
        if of_the_dead:
            # A worker that has just thawed gets a moment to report before its new claims are taken.
            lapsed = ~Q(worker__in=db.rows(Worker).filter(ALIVE).values("pk"))
            whose |= lapsed & Q(app=app, updated_at__lt=times.now(-conf.lease() / 2))
        running = db.rows(Job).filter(whose, state=State.RUNNING)
        return [Stray._make(row) for row in running.values_list(*Stray._fields)]


def expired(app: str) -> list[str]:
    with session() as db:
        return list(
            db.rows(Worker).filter(app=app, lease_ends__lte=DatabaseEpoch()).values_list("pk", flat=True)
        )


def forget(workers: Collection[str]) -> None:
    with session() as db:
        db.rows(Worker).filter(pk__in=workers).delete()


def count(tallies: Mapping[tuple[str, str], int]) -> None:
    minute = int(clock.now() // 60)
    with session() as db:
        for policy in {policy for policy, _ in tallies}:
            more = {column: F(column) + tallies.get((policy, column), 0) for column in MinuteStats.COUNTS}
            row = db.rows(MinuteStats).filter(minute=minute, policy=policy)
            if not row.update(**more):
                db.rows(MinuteStats).bulk_create(
                    [MinuteStats(minute=minute, policy=policy)], ignore_conflicts=True
                )
                row.update(**more)
                pruning.prune_records()
