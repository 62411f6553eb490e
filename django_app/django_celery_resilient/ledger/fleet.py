"""Which workers live, what they serve, and what the dead ones held."""

from collections.abc import Collection, Mapping

from django.db.models import F, Q

from celery_resilient.core import clock
from celery_resilient.core.fleet import OrphanedJob, WorkerInfo
from celery_resilient.core.states import ON_A_WORKER
from celery_resilient.core.text import digest, label
from django_celery_resilient import conf, times
from django_celery_resilient.ledger import connection, pruning
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import Session
from django_celery_resilient.models import Job, MinuteStats, ServedQueue, Worker
from django_celery_resilient.models.fleet import ALIVE, DatabaseEpoch


def register(worker: WorkerInfo) -> None:
    with session() as db:
        served = [{"id": digest(worker.app, name), "app": worker.app, "name": name} for name in worker.queues]
        db.insert_missing(ServedQueue, served)
        now = times.now()
        fields = worker._asdict() | {"hostname": label(worker.hostname), "seen_at": now, "active_at": now}
        fields["lease_ends"] = DatabaseEpoch() + conf.lease()
        if not db.rows(Worker).filter(pk=worker.id).update(**fields):
            db.rows(Worker).create(started_at=now, **fields)


def beat(worker: str, active_at: float) -> bool:
    with session(connection.heartbeat) as db:
        renewed = {"lease_ends": DatabaseEpoch() + conf.lease(), "seen_at": times.now()}
        return bool(db.rows(Worker).filter(pk=worker).update(active_at=times.moment(active_at), **renewed))


def served_queues() -> set[tuple[str, str]]:
    with session() as db:
        return set(db.rows(ServedQueue).values_list("app", "name"))


def live_tasks(app: str, queue: str) -> set[str]:
    with session() as db:
        workers = db.rows(Worker).filter(ALIVE, app=app).values_list("queues", "tasks")
        return {task for queues, tasks in workers if queue in queues for task in tasks}


def orphans(worker: str, *, of_the_dead: bool) -> list[OrphanedJob]:
    with session() as db:
        whose = Q(worker=worker)
        if of_the_dead:
            # A worker that has just thawed gets a moment to report before its new claims are taken.
            lapsed = ~Q(worker__in=db.rows(Worker).filter(ALIVE).values("pk"))
            whose |= lapsed & Q(updated_at__lt=times.now(-conf.lease() / 2))
        found = db.rows(Job).filter(whose, state__in=ON_A_WORKER).values_list(*OrphanedJob._fields)
        return [OrphanedJob(pk.hex, *rest) for pk, *rest in found]


def expired(app: str) -> list[str]:
    with session() as db:
        return list(db.rows(Worker).filter(~ALIVE, app=app).values_list("pk", flat=True))


def forget(workers: Collection[str]) -> None:
    with session() as db:
        db.rows(Worker).filter(pk__in=workers).delete()


def count(outcomes: Mapping[tuple[str, str], int]) -> None:
    with session() as db:
        for policy in {policy for policy, _ in outcomes}:
            counts = {column: outcomes.get((policy, column), 0) for column in MinuteStats.COUNTS}
            if add_to_minute(db, policy, counts):
                pruning.prune_records()


def add_to_minute(db: Session, policy: str, counts: Mapping[str, int]) -> bool:
    """Add to a policy's counts, and say whether they are this minute's first."""
    minute, more = int(clock.now() // 60), {column: F(column) + count for column, count in counts.items()}
    row = db.rows(MinuteStats).filter(minute=minute, policy=policy)
    if row.update(**more):
        return False
    db.insert_missing(
        MinuteStats, [{"minute": minute, "policy": policy, **dict.fromkeys(MinuteStats.COUNTS, 0)}]
    )
    row.update(**more)
    return True
