"""Jobs that enter the ledger in their caller's transaction, and go to the broker after it."""

import warnings
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

from celery import Task
from celery.result import AsyncResult
from django.db import DEFAULT_DB_ALIAS, transaction
from kombu import serialization

from celery_resilient import publishing
from celery_resilient.core import clock
from celery_resilient.core.decision import Cause, Progress
from celery_resilient.core.identity import Stamp, new_id
from celery_resilient.core.message import Message
from celery_resilient.core.records import Job, Outgoing, Parcel
from celery_resilient.execution import describe
from celery_resilient.ledger import ledger
from celery_resilient.sending import posting


def send(task: Task, args: Any, kwargs: Any, options: dict[str, Any]) -> AsyncResult:
    result, messages = build(task, args, kwargs, options)
    for message in messages:
        job = job_of(task, message)
        due_at = publishing.moment_of(task.app, message.headers.get("eta")) or clock.now()
        parcel = Parcel(job, message, min(due_at, job.progress.expires_at or due_at), Cause.ETA)
        write(partial(_park, task, parcel))
    return result


def build(task: Task, args: Any, kwargs: Any, options: dict[str, Any]) -> tuple[AsyncResult, list[Message]]:
    """What the task's own `apply_async` would have published."""
    options = {"ignore_result": task.ignore_result} | options
    # Celery would route a wait through the broker's delay queues, if it has them.
    eta, countdown = options.pop("eta", None), options.pop("countdown", None)
    due_at = clock.now() + countdown if countdown else publishing.moment_of(task.app, eta)
    result, messages = publishing.catch(task.apply_async, args=args, kwargs=kwargs, **options)
    if due_at is not None:
        header = datetime.fromtimestamp(due_at, UTC).isoformat()
        messages = [message.with_headers(eta=header) for message in messages]
    for message in messages:
        _require_room(task, message)
    return result, messages


def call_of(message: Message) -> describe.Call:
    """A fresh copy of the arguments, as a worker would decode them."""
    body = serialization.loads(message.body, message.content_type, message.content_encoding, force=True)
    args, kwargs, _ = publishing.parts(body)
    return describe.Call(args, kwargs, message.headers.get("argsrepr"), message.headers.get("kwargsrepr"))


def job_of(task: Task, message: Message) -> Job:
    call, job_id = call_of(message), new_id()
    shown = describe.for_show(task, call)
    progress = Progress(
        retries=message.headers.get("retries") or 0,
        expires_at=publishing.moment_of(task.app, message.headers.get("expires")),
    )
    return Job(job_id, describe.labels(task.app, message, task, shown), job_id, progress=progress)


def write(change: Callable[[], object]) -> None:
    """Change the ledger in the caller's transaction or, if that is on another database, after its commit."""
    storage = ledger().storage
    if other := foreign_transaction():
        warnings.warn(
            f"The ledger is on database {storage.alias()!r} and the transaction on {other!r}, so the two "
            "cannot be atomic. The job is stored after the commit, and is lost if the process dies first.",
            RuntimeWarning,
            stacklevel=1,
        )
        transaction.on_commit(partial(write, change), other)
        return
    with storage.joined():
        change()


def foreign_transaction() -> str | None:
    """The alias of the caller's transaction, if the ledger cannot join it."""
    storage = ledger().storage
    aliases = storage.open_transactions()
    own = (alias for alias in (DEFAULT_DB_ALIAS, storage.alias(), *aliases) if alias in aliases)
    return None if (first := next(own, None)) == storage.alias() else first


def post_on_commit(task: Task, outgoing: Outgoing, due_at: float) -> None:
    transaction.on_commit(partial(posting.post, task.app, outgoing, due_at), ledger().storage.alias())


def _park(task: Task, parcel: Parcel) -> None:
    ledger().intake.park([parcel])
    post_on_commit(task, Outgoing(Stamp(parcel.job.id, 1), parcel.message), parcel.due_at)


def _require_room(task: Task, message: Message) -> None:
    with ledger().storage.joined():
        most = ledger().storage.capacity()
    if message.exceeds(most):
        size = len(message.pack())
        raise ValueError(
            f"The message for {task.name} has {size:,} bytes, and the ledger's database takes {most:,}: "
            "store the data elsewhere and pass a reference"
        )
