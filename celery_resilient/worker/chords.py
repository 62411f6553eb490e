"""A chord counts each member once, and still sends its body when a dead member is replayed."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from celery import states
from celery.canvas import maybe_signature
from celery.exceptions import ChordError

from celery_resilient import describe, publishing
from celery_resilient.decision import Reason
from celery_resilient.identity import Stamp, derived_id
from celery_resilient.ledger.records import Ticket
from celery_resilient.outages import patiently
from celery_resilient.worker import strangers
from celery_resilient.worker.chord_stores import Standing, StoredResults, store_of
from celery_resilient.worker.delivery import Delivery
from celery_resilient.worker.job_run import JobRun

_SURELY_SIZED = 60
"""Seconds after which a chord whose members are still being sent has had its size set."""


def count_once(
    run: JobRun, count: Callable[..., Any], request: Any, state: str, result: object, **kwargs: Any
) -> None:
    if not (run.ending and request.group and request.id):
        count(request, state, result, **kwargs)
        return
    store, notes = store_of(run.task.backend, request.group), run.ledger.chords
    roll = None if state == states.SUCCESS else store.roll()
    alias, transaction = store.transaction()
    joined = run.ledger.storage.joined() if alias == run.ledger.storage.alias() else nullcontext()
    with (
        transaction,
        joined,
        publishing.descending_from(lambda: (request.group, patiently(notes.round, request.group))),
    ):
        counted, failed_with = patiently(notes.note, request.group, request.id, run.job.id, roll)
        if not counted and roll is None and _has_outlasted(run, store):
            _send_body(run, request, Standing.GONE)
        elif not counted or store.lacks(request.id):
            count(request, state, result, **kwargs)
        elif roll is None:
            _send_body(
                run, request, store.amend(request, result, failed_with) if failed_with else store.unsent()
            )


def start_once(run: JobRun, start: Callable[..., Any], header: Any, *args: Any, **kwargs: Any) -> None:
    """A job that is telling for the second time may have started the next chord the first time."""
    if not (
        run.job.outcome and isinstance(header, tuple) and store_of(run.task.backend, header[0]).has_started()
    ):
        start(header, *args, **kwargs)


def _has_outlasted(run: JobRun, store: StoredResults) -> bool:
    if not run.job.resumed or not (expires := store.backend.expires):
        return False
    age = run.now() - (run.job.progress.started_at or run.now())
    return (age > min(expires, _SURELY_SIZED) or bool(run.job.replays)) and store.has_expired()


def _send_body(run: JobRun, request: Any, members: list[Any] | Standing) -> None:
    body = maybe_signature(request.chord, app=run.task.app)
    if isinstance(members, list):
        body.delay(members)
    elif members is Standing.GONE:
        _bury_body(run, request, body)


def _bury_body(run: JobRun, request: Any, body: Any) -> None:
    app, error = (
        run.task.app,
        ChordError(f"the results of the other members of chord {request.group} are gone"),
    )
    _, messages = publishing.catch(body.clone().apply_async, args=([],), ignore_result=False)
    for number, message in enumerate(messages):
        stamp = Stamp(derived_id(request.group, Reason.CHORD_BROKEN.value, number))
        delivery = Delivery(
            Ticket(stamp, f"{run.job.token}.{number}", run.worker), message, redelivered=False
        )
        job = delivery.job(app, app.tasks.get(message.headers["task"]))
        patiently(strangers.bury, delivery, job, Reason.CHORD_BROKEN, describe.failure(error))
    if run.task.backend.get_state(body.id) not in states.READY_STATES:
        try:
            raise error
        except ChordError:
            run.task.backend.chord_error_from_stack(body, error)
