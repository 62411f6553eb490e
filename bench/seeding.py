"""Filling the ledger with many jobs without sending each."""

from dataclasses import replace

from celery.utils.functional import chunks

from celery_resilient import describe, publishing
from celery_resilient.decision import Cause
from celery_resilient.identity import new_id
from celery_resilient.ledger import ledger
from celery_resilient.ledger.records import Job, Parcel


def park(task, args, count, due_at):
    """Store `count` jobs of the same call, all due at one time."""
    [message] = publishing.catch(task.apply_async, args=args, ignore_result=True)[1]
    job = Job("", describe.labels(task.app, message, task, describe.Call(args, {}, repr(args), "{}")), "")
    ids = (new_id() for _ in range(count))
    for batch in chunks(ids, 3000):
        with ledger().storage.atomic(), ledger().storage.joined():
            ledger().intake.park(
                [Parcel(replace(job, id=each), message, due_at, Cause.ETA) for each in batch]
            )
