"""Celery's revoke commands, written to the ledger, and the ledger's cancellations, told to Celery."""

import functools
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery import Celery, signals
from celery.app.task import Context
from celery.utils.functional import maybe_list
from celery.worker.control import Panel
from kombu import serialization

from celery_resilient import describe
from celery_resilient.ledger import ledger
from celery_resilient.message import Message

logger = logging.getLogger("celery_resilient")


def record_commands() -> None:
    for name, record in (("revoke", _by_id), ("terminate", _by_id), ("revoke_by_stamped_headers", _by_stamp)):
        if not hasattr(Panel.data[name], "records"):
            Panel.data[name] = _recording(Panel.data[name], record)


def tell(app: Celery, hostname: str) -> None:
    with ledger().revocations.untold(describe.app_name(app)) as cancelled:
        for labels, message in cancelled:
            request, task = _context(app, message), app.tasks.get(labels.task_name)
            stored = not request.ignore_result or app.conf.task_store_errors_even_if_ignored
            (task or app).backend.mark_as_revoked(request.id, "revoked", request=request, store_result=stored)
            signals.task_revoked.send(task, request=request, terminated=False, signum=None, expired=False)
        # Flower switches events on in running workers, so the setting does not say whether anyone listens.
        with suppress(Exception), app.events.default_dispatcher(hostname=hostname) as events:
            for _, message in cancelled:
                events.send(
                    "task-revoked",
                    uuid=message.headers.get("id"),
                    terminated=False,
                    signum=None,
                    expired=False,
                )


def _context(app: Celery, message: Message) -> Context:
    args, kwargs, embed = (), {}, {}
    with suppress(Exception):
        accept = serialization.prepare_accept_content(app.conf.accept_content)
        args, kwargs, embed = serialization.loads(
            message.body, message.content_type, message.content_encoding, accept
        )
    return Context(
        message.headers | message.properties | dict(embed), args=args, kwargs=kwargs, delivery_info={}
    )


def _recording(command: Callable[..., Any], record: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(command)
    def recording(state: Any, **arguments: Any) -> Any:
        if node := getattr(state.consumer.controller, "resilient", None):
            node.scribe.call(None, record, node.app_name, arguments)
        return command(state, **arguments)

    recording.records = True  # type: ignore[attr-defined]
    return recording


def _by_id(app: str, arguments: dict[str, Any]) -> None:
    ledger().revocations.revoke(app, maybe_list(arguments["task_id"]) or [])


def _by_stamp(app: str, arguments: dict[str, Any]) -> None:
    stamps = arguments["headers"]
    if isinstance(stamps, list):
        stamps = dict(pair.split("=", 1) for pair in stamps)
    ledger().revocations.revoke_stamped(app, {name: maybe_list(values) for name, values in stamps.items()})
