"""Celery's revoke commands, written to the ledger, and the ledger's cancellations, announced to Celery."""

import functools
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from celery import Celery, signals
from celery.app.task import Context
from celery.utils.functional import maybe_list
from celery.worker import state as worker_state
from celery.worker.control import Panel
from django.db import connections
from kombu import serialization

from celery_resilient.classify import Verdict, classify
from celery_resilient.core import clock
from celery_resilient.core.message import Message, parts, share_a_stamp
from celery_resilient.execution import describe, error_text
from celery_resilient.ledger import ledger

logger = logging.getLogger("celery_resilient")

Command = Callable[..., Any]

_QUIETLY = {"terminated": False, "signum": None, "expired": False}


def record_commands() -> None:
    for name, record in (("revoke", _by_id), ("terminate", _by_id), ("revoke_by_stamped_headers", _by_stamp)):
        if not hasattr(Panel.data[name], "records"):
            Panel.data[name] = _recording(Panel.data[name], record)


def is_revoked(headers: Mapping[str, Any]) -> bool:
    """Whether this worker has been told to discard the message."""
    stamps = headers.get("stamps")
    by_stamp = isinstance(stamps, Mapping) and share_a_stamp(stamps, worker_state.revoked_stamps)
    return by_stamp or str(headers.get("id")) in worker_state.revoked


def announce(app: Celery, hostname: str) -> bool:
    """Do for some cancelled jobs what a worker does for a revoked message, and say whether there were any."""
    try:
        with ledger().revocations.unannounced(describe.app_name(app)) as cancelled:
            requests = [(task_name, _context(app, stored)) for task_name, stored in cancelled]
            for task_name, request in requests:
                _mark_revoked(app, app.tasks.get(task_name), request)
            # Flower switches events on in running workers, so the setting does not say who listens.
            with suppress(Exception), app.events.default_dispatcher(hostname=hostname) as events:
                for _, request in requests:
                    events.send("task-revoked", uuid=request.id, **_QUIETLY)
    finally:
        connections.close_all()  # The django-db backend's, which nothing else closes in this thread.
    return bool(cancelled)


def _mark_revoked(app: Celery, task: Any, request: Context) -> None:
    stored = not request.ignore_result or (task and task.store_errors_even_if_ignored)
    try:
        (task or app).backend.mark_as_revoked(request.id, "revoked", request=request, store_result=stored)
    except Exception as error:
        if classify(error, now=clock.now()).verdict in (Verdict.TRANSIENT, Verdict.TIMEOUT):
            raise
        logger.error(
            "REVOKED could not be stored for %s:\n%s", request.id, error_text.error_info(error).traceback
        )
    signals.task_revoked.send(task, request=request, **_QUIETLY)


def _context(app: Celery, stored: bytes) -> Context:
    fields: dict[str, Any] = {"args": (), "kwargs": {}, "delivery_info": {}}
    with suppress(Exception):  # A job that cannot be decoded can be cancelled all the same.
        message = Message.unpack(stored)
        fields = message.headers | message.properties | fields
        accept = serialization.prepare_accept_content(app.conf.accept_content)
        payload = serialization.loads(message.body, message.content_type, message.content_encoding, accept)
        args, kwargs, canvas = parts(payload)
        fields |= canvas | {"args": args, "kwargs": kwargs}
    return Context(fields)


def _recording(command: Command, record: Callable[[str, dict[str, Any]], bool]) -> Command:
    @functools.wraps(command)
    def recording(state: Any, **arguments: Any) -> Any:
        if step := getattr(state.consumer.controller, "resilient", None):
            step.services.writer.repeat_until_done(
                functools.partial(record, describe.app_name(state.app), arguments)
            )
        return command(state, **arguments)

    recording.records = True  # type: ignore[attr-defined]
    return recording


def _by_id(app: str, arguments: dict[str, Any]) -> bool:
    return ledger().revocations.revoke(app, maybe_list(arguments["task_id"]) or [])


def _by_stamp(app: str, arguments: dict[str, Any]) -> bool:
    stamps = arguments["headers"]
    if isinstance(stamps, list):  # As the command line sends them.
        stamps = dict(pair.split("=", 1) for pair in stamps)
    return ledger().revocations.revoke_stamped(
        app, {name: maybe_list(values) for name, values in stamps.items()}
    )
