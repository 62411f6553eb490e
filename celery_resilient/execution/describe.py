"""Jobs and errors as people may see them: masked, capped and storable."""

import inspect
import logging
import traceback
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

from celery import Task
from celery.utils.saferepr import saferepr

from celery_resilient import unique
from celery_resilient.classify import class_name
from celery_resilient.core import clock, codec, encryption, grouping, selectors
from celery_resilient.core.decision import Progress
from celery_resilient.core.message import Message, moment_of
from celery_resilient.core.records import ErrorInfo, Job, Labels, NewJob
from celery_resilient.core.states import State
from celery_resilient.core.text import capped, label, storable
from celery_resilient.execution import tracebacks
from celery_resilient.masking import Masked, mask_arguments, mask_text

logger = logging.getLogger("celery_resilient")

UNPRINTABLE = "<str() of the error failed>"
CHUNK = "__chunk__"
"""The one keyword argument of a job that runs many calls of its task."""
LONGEST_MESSAGE = 4_000
LONGEST_TRACEBACK = 32_000
_LONGEST_ARGUMENTS = 2_000
_LONGEST_SECRET = 4_000
_MOST_RETRIES = 2**30
_HIGHEST_PRIORITY = 255
_NO_BRACKETS = str.maketrans("", "", "()[], ")


class Call(NamedTuple):
    """A task's arguments, and the text that the sender chose to show for them."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    argsrepr: str | None = None
    kwargsrepr: str | None = None

    @property
    def reprs(self) -> dict[str, str | None]:
        """The two texts under the names of their headers."""
        return {"argsrepr": self.argsrepr, "kwargsrepr": self.kwargsrepr}


def shown(text: str, limit: int, secrets: Iterable[str] = ()) -> str:
    """Any text, fit to store and to show."""
    # Capping twice bounds the work of masking, and drops a secret that the first cut has split.
    return capped(storable(mask_text(capped(text, limit + 2 * _LONGEST_SECRET), secrets)), limit)


def masked(task: Task, call: Call) -> tuple[str, str]:
    """The call's `argsrepr` and `kwargsrepr` with secrets masked. One that the sender wrote is kept."""
    safe = _mask(task, call)
    return (
        _masked_repr(task, call.argsrepr, call.args, safe.args, safe.secrets),
        _masked_repr(task, call.kwargsrepr, call.kwargs, safe.kwargs, safe.secrets),
    )


def for_show(task: Task, call: Call) -> Call:
    return Call(call.args, call.kwargs, *masked(task, call))


def secrets_of(task: Task, call: Call) -> list[str]:
    """The values that must not show in an error: the secret ones, and those that an `argsrepr` hides."""
    found = list(_mask(task, call).secrets)
    for text, values in ((call.argsrepr, call.args), (call.kwargsrepr, call.kwargs)):
        if text and values:
            every = mask_arguments((values,), {}, ("all",), ("all",)).secrets
            hidden = [value for value in every if value not in text]
            if hidden and not _is_celerys(task, text, values):
                found += hidden
    return found


def call_of(message: Message) -> Call:
    """A fresh copy of the message's arguments, as a worker would decode them."""
    args, kwargs, _ = message.decode()
    return Call(args, kwargs, message.headers.get("argsrepr"), message.headers.get("kwargsrepr"))


def new_job(app: Any, job_id: str, message: Message, task: Task | None, call: Call | None) -> NewJob:
    """The message as a job to store. It is due at its ETA, or at its expiry if that comes first."""
    job, now = job_of(app, job_id, message, task, call), clock.now()
    eta = _moment(app, message, "eta") or 0
    if job.uniqueness and job.uniqueness.wait:
        eta = max(eta, now + job.uniqueness.wait)
    if eta > now:
        return NewJob(job, message.pack(), State.WAITING, min(eta, job.progress.expires_at or eta))
    return NewJob(job, message.pack(), State.QUEUED, now)


def new_job_without_caller(
    app: Any, job_id: str, message: Message, task: Task | None, call: Call | None
) -> NewJob:
    """`new_job` where no caller can be told that an option raised.

    The job is then stored with fewer labels. Its worker applies the options again, and makes the letter.
    """
    try:
        return new_job(app, job_id, message, task, call)
    except Exception:
        return new_job(app, job_id, message, task, None)


def job_of(app: Any, job_id: str, message: Message, task: Task | None, call: Call | None) -> Job:
    """The job that a message makes. Without its task and its arguments, it gets fewer labels."""
    retries = message.headers.get("retries")
    progress = Progress(
        retries=retries if isinstance(retries, int) and 0 <= retries < _MOST_RETRIES else 0,
        expires_at=_moment(app, message, "expires"),
    )
    shown = for_show(task, call) if task and call else None
    job = Job(job_id, labels(app, message, task, shown), job_id, progress=progress)
    if task and call and getattr(task, "unique", None) and CHUNK not in call.kwargs:
        job.uniqueness = unique.of_call(job.labels.app, task, message, call.args, call.kwargs)
    return job


def labels(app: Any, message: Message, task: Task | None = None, call: Call | None = None) -> Labels:
    """What to find a message's job by. `call` has been through `for_show`."""
    headers = message.headers
    task_id, root_id, group_id = headers.get("id"), headers.get("root_id"), headers.get("group")
    stamps, priority = headers.get("stamps"), message.properties.get("priority")
    policy = getattr(task, "policy", "") if getattr(task, "follows_policy", False) else ""
    found = Labels(
        app=app_name(app),
        task_id=label(task_id or ""),
        task_name=label(headers.get("task") or ""),
        queue=label(message.queue),
        policy=policy.strip() if isinstance(policy, str) else policy.name,
        partition=partition_of(task, call) if task and call else "",
        key=_selected_or_logged(task, "key", call) if task and call else None,
        arguments=arguments(call) if call else "",
        root_id=label(root_id) if root_id and root_id != task_id else None,
        group_id=label(group_id) if group_id else None,
        stamps=codec.dumps(stamps) if stamps and isinstance(stamps, dict) else None,
        replayable=bool(getattr(task, "replayable", True)),
        priority=min(max(priority, 0), _HIGHEST_PRIORITY) if isinstance(priority, int) else 0,
    )
    return _grouped(found, task, call) if task and call else found


def selected(task: Task, option: str, call: Call) -> str | None:
    """The label that an option such as `tenant_of` picks from a call. It raises what the option raises."""
    if (selector := getattr(type(task), option, None)) is None or CHUNK in call.kwargs:
        return None
    try:
        return selectors.text(task, selector, call.args, call.kwargs)
    except Exception as error:
        error.add_note(f"It was raised by `{option}` of {task.name}.")
        raise


def partition_of(task: Task, call: Call) -> str:
    return _selected_or_logged(task, "partition", _first_item(call)) or ""


def arguments(call: Call) -> str:
    """The label that shows the arguments. Masked as they are, they are personal data, so it is encrypted too."""
    return encryption.encrypt(storable(capped(f"{call.argsrepr} {call.kwargsrepr}", _LONGEST_ARGUMENTS)))


def received_fields(headers: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `task-received` event, from headers whose arguments are masked."""
    return {name: headers.get(name) for name in ("root_id", "parent_id", "eta", "expires")} | {
        "uuid": headers["id"],
        "name": headers.get("shadow") or headers["task"],
        "args": headers["argsrepr"],
        "kwargs": headers["kwargsrepr"],
        "retries": headers.get("retries", 0),
    }


def app_name(app: Any) -> str:
    return label(app.main or "__main__")


def error_info(error: BaseException, secrets: Sequence[str] = ()) -> ErrorInfo:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # The project's own innermost function says more than a library's. Line numbers move with each deploy.
    own = [frame for frame in frames if not _is_library(frame.f_code.co_filename)] or frames
    place = f"{own[-1].f_globals.get('__name__')}.{own[-1].f_code.co_qualname}" if own else ""
    return ErrorInfo(
        error_type=label(class_name(type(error))),
        error_message=shown(message_of(error), LONGEST_MESSAGE, secrets),
        traceback=shown(tracebacks.formatted(error), LONGEST_TRACEBACK, secrets),
        place=label(place),
    )


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return UNPRINTABLE


def _first_item(call: Call) -> Call:
    """A chunk has the partition and the tenant of its first item."""
    match call.kwargs.get(CHUNK):
        case [[*first], *_]:
            return Call(first, {})
    return call


def _grouped(found: Labels, task: Task, call: Call) -> Labels:
    """Add the job's tenant and line. It raises what the task's options raise."""
    if (wanted := grouping.of(task)) is None:
        return found
    tenant = (selected(task, "tenant_of", _first_item(call)) or "") if wanted.has_tenants else None
    line = None
    if wanted.is_ordered:
        line = grouping.line_id(found.policy, selected(task, "ordered_by", call), found.task_id)
    return found._replace(grouping=wanted.id, tenant=tenant, line=line)


def _moment(app: Any, message: Message, header: str) -> float | None:
    """The time in a header. A message with a malformed one becomes a letter, and needs its job too."""
    if value := message.headers.get(header):
        with suppress(Exception):
            return moment_of(app, value)
    return None


def _mask(task: Task, call: Call) -> Masked:
    names, sensitive = _parameters(task), getattr(task, "sensitive", ())
    chunk = call.kwargs.get(CHUNK)
    if not (isinstance(chunk, list | tuple) and all(isinstance(item, list | tuple) for item in chunk)):
        return mask_arguments(call.args, call.kwargs, names, sensitive)
    items = [mask_arguments(item, {}, names, sensitive) for item in chunk]
    secrets = {secret: None for item in items for secret in item.secrets}
    return Masked(tuple(call.args), {CHUNK: [item.args for item in items]}, tuple(secrets))


def _masked_repr(task: Task, text: str | None, values: object, safe: object, secrets: Sequence[str]) -> str:
    if text is None or (safe is not values and _is_celerys(task, text, values)):
        return _repr(task, safe)
    return mask_text(str(text), secrets) if secrets or "://" in str(text) else str(text)


def _is_celerys(task: Task, text: str, values: object) -> bool:
    """Whether the text is the default. Tuples have become lists on the way, so brackets do not count."""
    default = _repr(task, values)
    given, expected = str(text).translate(_NO_BRACKETS), default.translate(_NO_BRACKETS)
    # For the same reason, a text that was cut short may have been cut at another place.
    end = len(expected) * 9 // 10 if len(default) >= task.app.amqp.argsrepr_maxsize else None
    return given[:end] == expected[:end]


def _repr(task: Task, values: object) -> str:
    return str(saferepr(values, task.app.amqp.argsrepr_maxsize))


@cache
def _parameters(task: Task) -> tuple[str, ...]:
    listed = inspect.signature(task.run).parameters.values()
    positional = (each for each in listed if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD))
    return tuple(f"*{each.name}" if each.kind is each.VAR_POSITIONAL else each.name for each in positional)


def _selected_or_logged(task: Task, option: str, call: Call) -> str | None:
    """Apply a task's `key` or `partition`. A fault in either must not cost the job."""
    try:
        return selected(task, option, call)
    except Exception as error:
        logger.warning("The %s function of %s raised %s", option, task.name, class_name(type(error)))
        return None


@lru_cache(maxsize=4096)
def _is_library(path: str) -> bool:
    return any(part in path for part in ("-packages/", "/lib/python3", "/celery_resilient/", "<"))
