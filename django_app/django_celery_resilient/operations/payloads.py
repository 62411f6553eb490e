"""Reading a job's payloads, and rewriting its arguments. Only JSON is decoded, so nothing is unpickled."""

import inspect
import json
from typing import Any

from celery import Task
from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _
from kombu.utils import json as kombu_json

from celery_resilient.core import encryption
from celery_resilient.core.message import Message
from celery_resilient.core.records import ErrorInfo
from celery_resilient.execution import calls, describe, error_text
from celery_resilient.execution.calls import Call
from celery_resilient.masking import SEARCHED
from django_celery_resilient.models import Job
from django_celery_resilient.models.job import Failing
from django_celery_resilient.registry import loaded_app

Arguments = tuple[list[Any], dict[str, Any]]

_HIDDEN = ("(...)", "{...}")


def arguments_of(job: Job) -> Arguments | None:
    """The job's true arguments, or None if they are erased, are not JSON, or need a key that is not set.

    Dates, decimals and the like stay in the tagged form that Kombu gives them, so an edit keeps their types.
    """
    is_readable = job.message and not encryption.missing_key_of(job.message)
    message = Message.unpack(job.message) if job.message and is_readable else None
    if message is None or message.content_type != "application/json":
        return None
    try:
        body = json.loads(message.body)
    except (ValueError, RecursionError):
        return None
    match [body.get("args", []), body.get("kwargs", {})] if isinstance(body, dict) else body:
        case [list(args), dict(kwargs), *_rest]:
            return args, kwargs
    return None


def reveal_error(row: Failing) -> None:
    """Give a loaded attempt or letter the message and the whole traceback that it keeps as payload."""
    if row.error_payload is None:
        return
    try:
        info = error_text.revealed(ErrorInfo(error_payload=encryption.decrypt(row.error_payload)))
    except (encryption.MissingKey, ValueError) as error:
        row.error_message = f"({error})"
    else:
        row.error_message, row.traceback = info.error_message, info.traceback


def rewritten(job: Job, args: object, kwargs: object) -> tuple[Message, dict[str, Any]]:
    """The job's message with other arguments, and the labels that follow from them."""
    if key_id := encryption.missing_key_of(job.message):
        raise ValidationError(_("The arguments are %s.") % encryption.MissingKey(key_id))
    if job.message is None or (before := arguments_of(job)) is None:
        raise ValidationError(_("Only arguments that were sent as JSON can be edited."))
    if calls.CHUNK in before[1]:
        raise ValidationError(
            _("A chunk cannot be edited, since starting over would repeat its finished items.")
        )
    message, app = Message.unpack(job.message), loaded_app()
    task, call = app.tasks.get(job.task_name), _as_received(args, kwargs)
    if task:
        _require_fit(task, call)
    # Without the task there is no knowing which of its parameters are sensitive.
    is_hidden = task is None or _sender_hid(task, before, message)
    call = Call(call.args, call.kwargs, *_HIDDEN) if is_hidden else calls.for_show(task, call)
    message = _with_arguments(message, call)
    labels = describe.labels(app, message, task, call)._asdict()
    return message, {name: labels[name] for name in ("arguments", *(("key", "partition") if task else ()))}


def uniqueness_of(job: Job, message: Message) -> str | None:
    """What the job's `uniqueness` is with another message. Without its task's code, it stays as it was."""
    app = loaded_app()
    if (task := app.tasks.get(job.task_name)) is None:
        return job.uniqueness
    try:
        rule = describe.job_of(app, job.pk.hex, message, task, describe.call_of(message)).uniqueness
    except Exception as error:
        raise ValidationError(_("An option of the task refuses these arguments: %r") % error) from None
    return rule.pack() if rule else None


def _as_received(args: object, kwargs: object) -> Call:
    if not isinstance(args, list | tuple):
        raise ValidationError(_("The positional arguments must be a list, such as [1, 2]."))
    if not isinstance(kwargs, dict):
        raise ValidationError(_('The keyword arguments must be an object, such as {"order": 7}.'))
    try:
        return Call(*kombu_json.loads(kombu_json.dumps([args, kwargs])))
    except Exception as error:  # A tagged value goes to a decoder that may raise anything.
        raise ValidationError(_("The arguments cannot be sent as JSON: %s") % error) from None


def _require_fit(task: Task, call: Call) -> None:
    try:
        inspect.signature(task.run).bind(*call.args, **call.kwargs)
    except TypeError as error:
        problem = _("The arguments do not fit %(task)s: %(error)s.") % {"task": task.name, "error": error}
        raise ValidationError(problem) from None


def _sender_hid(task: Task, arguments: Arguments, message: Message) -> bool:
    """Whether the message's own `argsrepr` hides more than masking would."""
    plain = Call(*kombu_json.loads(json.dumps(arguments)))
    sent = Call(plain.args, plain.kwargs, message.headers.get("argsrepr"), message.headers.get("kwargsrepr"))
    return not set(calls.hidden_by_sender(task, sent)) <= set(calls.mask(task, plain, SEARCHED).secrets)


def _with_arguments(message: Message, call: Call) -> Message:
    body = json.loads(message.body)
    if isinstance(body, dict):  # Protocol 1.
        body |= {"args": call.args, "kwargs": call.kwargs}
    else:
        body[:2] = call.args, call.kwargs
    edited = message._replace(body=kombu_json.dumps(body).encode())
    return edited.with_headers(argsrepr=call.argsrepr, kwargsrepr=call.kwargsrepr)
