"""The steps of `0002_queue_of_record` that are not changes of the schema."""

from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from typing import Any

from celery import current_app
from django.core.management import CommandError
from django.db.models import Count, Q

from celery_resilient.core.message import Message
from celery_resilient.core.records import Labels
from django_celery_resilient import times
from django_celery_resilient.models.fleet import ALIVE

_APP = "django_celery_resilient"
_TRIGGER = "resilient_job_needs_lane"
_PAGE = 200
_HIGHEST_PRIORITY = 255
_CLOSED = ("succeeded", "failed", "discarded", "cancelled")
_NO_HOLDER = dict.fromkeys(("token", "worker", "gate", "waiting_for", "outcome"))


def refuse_live_workers(apps: Any, editor: Any) -> None:
    """A worker of 0.1 could not record the end of a job that it is running, and that job would run again."""
    if names := sorted(_rows(apps, editor, "Worker").filter(ALIVE).values_list("hostname", flat=True)):
        raise CommandError(
            f"Stop the workers of celery-resilient 0.1 before you migrate. Still alive: {', '.join(names)}. "
            "A worker that was killed counts as alive until its lease ends. Nothing has been changed."
        )


def convert_jobs(apps: Any, editor: Any) -> None:
    """Give each job that may still run its new state, lane and priority."""
    jobs, attempts, now = _rows(apps, editor, "Job"), _rows(apps, editor, "Attempt"), times.now()
    attempts.filter(cause="telling").update(cause="notify")
    unconverted = jobs.exclude(state__in=_CLOSED).defer("result").order_by("pk")
    page = list(unconverted[:_PAGE])
    while page:
        counts = dict(attempts.filter(job__in=page).order_by().values_list("job").annotate(Count("pk")))
        alike = defaultdict(list)
        for job in page:
            changes = _state_of(job, now) | _delivery_of(job) | {"recorded_attempts": counts.get(job.pk, 0)}
            alike[tuple(changes.items())].append(job.pk)
        for items, ids in alike.items():
            jobs.filter(pk__in=ids).update(**dict(items))
        page = list(unconverted.filter(pk__gt=page[-1].pk)[:_PAGE])


def convert_closed_jobs(apps: Any, editor: Any) -> None:
    """They never run again, so they need no lane, and only those that break the new constraint are written."""
    closed, now = _rows(apps, editor, "Job").filter(state__in=_CLOSED), times.now()
    closed.exclude(Q(**_NO_HOLDER)).update(**_NO_HOLDER)
    closed.filter(due_at=None).update(due_at=now)
    # A cancelled job kept its message until a worker had announced the revocation.
    pending = _rows(apps, editor, "PendingRevocation")
    unannounced = closed.filter(state="cancelled", message__isnull=False).values_list("pk", "app")
    pending.bulk_create((pending.model(job_id=pk, app=app, due_at=now) for pk, app in unannounced), _PAGE)


def convert_batches(apps: Any, editor: Any) -> None:
    for batch in _rows(apps, editor, "ReplayBatch").filter(filters__has_any_keys=["waiting_for", "attempt"]):
        for name in batch.filters.keys() & {"waiting_for", "attempt"}:
            batch.filters[name] = batch.filters[name].replace("telling", "notify")
        batch.save(update_fields=["filters"])


def add_sqlite_trigger(_apps: Any, editor: Any) -> None:
    """Make a worker of 0.1 fail when it starts a job, as it does on the other databases.

    SQLite would ignore its INSERT, and read the missing column in its UPDATE as a string. The worker would then
    take the message for a duplicate, and ack it.
    """
    if editor.connection.vendor == "sqlite":
        editor.execute(
            f"CREATE TRIGGER {_TRIGGER} BEFORE INSERT ON resilient_job WHEN NEW.lane IS NULL "
            "BEGIN SELECT RAISE(ABORT, 'the ledger has been migrated to celery-resilient 0.2'); END"
        )


def drop_sqlite_trigger(_apps: Any, editor: Any) -> None:
    if editor.connection.vendor == "sqlite":
        editor.execute(f"DROP TRIGGER IF EXISTS {_TRIGGER}")


def match_character_sets(apps: Any, editor: Any) -> None:
    """On MySQL, give the new tables the character set and the collation that `0001_initial` gave the others."""
    if editor.connection.vendor != "mysql":
        return
    with editor.connection.cursor() as cursor:
        cursor.execute(
            "SELECT table_name, table_collation FROM information_schema.tables WHERE table_schema = DATABASE()"
        )
        collations = dict(cursor.fetchall())
    wanted = collations["resilient_job"]
    for table in {model._meta.db_table for model in apps.get_app_config(_APP).get_models()}:
        if collations[table] != wanted:
            editor.execute(f"ALTER TABLE `{table}` CONVERT TO CHARACTER SET utf8mb4 COLLATE {wanted}")


def prepare_to_reverse(apps: Any, editor: Any) -> None:
    """Version 0.1 would never find an unfinished job of this one."""
    jobs = _rows(apps, editor, "Job")
    if count := jobs.exclude(state__in=(*_CLOSED, "published", "dead")).count():
        raise CommandError(
            f"{count:,} jobs are unfinished, and would be lost. Let them finish, cancel them, or hand them to "
            "the broker with `manage.py resilient export`. Nothing has been changed."
        )
    jobs.filter(state="published").delete()
    _rows(apps, editor, "Attempt").filter(cause="notify").update(cause="telling")
    _rows(apps, editor, "Worker").delete()


def _rows(apps: Any, editor: Any, model: str) -> Any:
    return apps.get_model(_APP, model)._base_manager.using(editor.connection.alias)


def _state_of(job: Any, now: datetime) -> dict[str, Any]:
    """The job's new state, with the columns that it changes."""
    if job.state == "dead":
        return _NO_HOLDER | {"due_at": None}
    if job.state == "running":  # Its worker is dead, and a new one will rescue it.
        state = "finishing" if job.outcome else "running"
        return {"state": state, "due_at": None, "waiting_for": None, "gate": None}
    # A queued job's timer said when to publish it again. Its message in the broker now runs nothing.
    due = {} if job.state == "waiting" and job.due_at else {"due_at": now}
    if job.outcome:
        return _NO_HOLDER | due | {"state": "unnotified", "outcome": job.outcome}
    if job.state == "held":
        return {"token": None, "worker": None}
    if job.state == "waiting" and job.token:  # It is running in its caller, under `now()`.
        return _NO_HOLDER | due | {"state": "inline", "token": job.token}
    if job.state == "queued" and (job.generation == 0 or job.waiting_for == "eta"):
        return _NO_HOLDER | due
    return _NO_HOLDER | due | {"state": "waiting", "waiting_for": job.waiting_for or "eta"}


def _delivery_of(job: Any) -> dict[str, Any]:
    """The columns that say which workers take the job, and in what order."""
    labels, changes = Labels(job.app, job.task_id, job.task_name, job.queue, job.policy), {}
    with suppress(Exception):  # A worker makes a dead letter of a message that cannot be read.
        message = Message.unpack(job.message)
        if isinstance(priority := message.properties.get("priority"), int):
            labels = labels._replace(priority=min(max(priority, 0), _HIGHEST_PRIORITY))
        if job.waiting_for == "eta" and (exchange := _lost_exchange(job.task_name, message.queue)):
            changes["message"] = message._replace(queue="", route=[exchange, message.queue]).pack()
            labels = labels._replace(queue="", via_broker=True)
        elif (job.state, job.waiting_for) == ("waiting", "eta"):
            labels = labels._replace(via_broker=message.needs_broker)
    names = ("queue", "priority", "via_broker", "lane")
    return changes | {name: getattr(labels, name) for name in names}


def _lost_exchange(task_name: str, queue: str) -> str | None:
    """The exchange of a job that has its routing key for a queue, as 0.1 stored a route that names no queue."""
    amqp = current_app.amqp
    if queue in amqp.queues:
        return None
    route = amqp.router.route({}, task_name)
    if not route.get("queue") and route.get("routing_key") == queue and route.get("exchange"):
        return str(getattr(route["exchange"], "name", route["exchange"]))
    bound = {each.exchange.name for each in amqp.queues.values() if each.routing_key == queue != each.name}
    return bound.pop() if len(bound) == 1 and queue not in amqp.queues else None
