"""The job that a message makes, and the labels that it is found by."""

import logging
from contextlib import suppress
from typing import Any

from celery import Task

from celery_resilient import unique
from celery_resilient.classify import class_name
from celery_resilient.core import clock, codec, encryption, grouping, selectors
from celery_resilient.core.decision import Progress
from celery_resilient.core.lanes import EXACT_PRIORITY_HEADER, EXACT_PRIORITY_ZERO
from celery_resilient.core.message import Message, moment_of
from celery_resilient.core.records import Job, Labels, NewJob
from celery_resilient.core.states import State
from celery_resilient.core.text import capped, hidden, label, storable
from celery_resilient.execution import calls
from celery_resilient.execution.calls import CHUNK, Call
from celery_resilient.masking import SEARCHED, SHOWN

logger = logging.getLogger("celery_resilient")

_LONGEST_ARGUMENTS = 2_000
_MOST_RETRIES = 2**30
_HIGHEST_PRIORITY = 255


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
    shown = calls.for_show(task, call) if task and call else None
    job = Job(job_id, labels(app, message, task, shown), job_id, progress=progress)
    if task and call and getattr(task, "unique", None) and CHUNK not in call.kwargs:
        job.uniqueness = unique.of_call(job.labels.app, task, message, call.args, call.kwargs)
    return job


def labels(app: Any, message: Message, task: Task | None = None, call: Call | None = None) -> Labels:
    """What to find a message's job by. `call` has been through `for_show`."""
    headers = message.headers
    task_id, root_id, group_id = headers.get("id"), headers.get("root_id"), headers.get("group")
    stamps = headers.get("stamps")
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
        priority=_priority(message),
    )
    return _grouped(found, task, call) if task and call else found


def selected(task: Task, option: str, call: Call) -> str | None:
    """The label that an option such as `tenant_of` picks from a call, as a digest if a secret went into it.

    It raises what the option raises.
    """
    text = _picked(task, option, call)
    return hidden(text) if text and not call.is_plain and _needs_secret(task, option, call, text) else text


def _picked(task: Task, option: str, call: Call) -> str | None:
    if (selector := getattr(type(task), option, None)) is None or CHUNK in call.kwargs:
        return None
    try:
        return selectors.text(task, selector, call.args, call.kwargs)
    except Exception as error:
        error.add_note(f"It was raised by `{option}` of {task.name}.")
        raise


def _needs_secret(task: Task, option: str, call: Call, text: str) -> bool:
    """Whether the option gives something else once the secrets are masked."""
    for bounds in (SHOWN, SEARCHED):
        safe = calls.mask(task, call, bounds)
        if not safe.has_secrets and (safe.is_complete or bounds is SEARCHED):
            return False
        with suppress(Exception):
            if _picked(task, option, Call(safe.args, safe.kwargs)) == text:
                return False
    return True


def partition_of(task: Task, call: Call) -> str:
    return _selected_or_logged(task, "partition", _first_item(call)) or ""


def arguments(call: Call) -> str:
    """The label that shows the arguments. It is encrypted, since masking leaves personal data in it."""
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


def _first_item(call: Call) -> Call:
    """The call itself or, for a chunk, the call of its first item.

    A chunk has the partition and the tenant of its first item.
    """
    match call.kwargs.get(CHUNK):
        case [[*first], *_]:
            return Call.of_item(first)
    return call


def _grouped(found: Labels, task: Task, call: Call) -> Labels:
    """Add the job's tenant and line. It raises what the task's options raise."""
    if (wanted := grouping.of(task)) is None:
        return found
    tenant = (selected(task, "tenant_of", _first_item(call)) or "") if wanted.has_tenants else None
    line = None
    if wanted.is_ordered:
        # A digest of the true value, since it may be secret for only some of the policy's tasks.
        line = grouping.line_id(found.policy, _picked(task, "ordered_by", call), found.task_id)
    return found._replace(grouping=wanted.id, tenant=tenant, line=line)


def _priority(message: Message) -> int:
    exact, priority = message.headers.get(EXACT_PRIORITY_HEADER), message.properties.get("priority")
    if isinstance(exact, int) and abs(exact) <= _HIGHEST_PRIORITY:
        return EXACT_PRIORITY_ZERO + exact
    return min(max(priority, 0), _HIGHEST_PRIORITY) if isinstance(priority, int) else 0


def _moment(app: Any, message: Message, header: str) -> float | None:
    """The time in a header. A message with a malformed one becomes a letter, and needs its job too."""
    if value := message.headers.get(header):
        with suppress(Exception):
            return moment_of(app, value)
    return None


def _selected_or_logged(task: Task, option: str, call: Call) -> str | None:
    """Apply a task's `key` or `partition`. A fault in either must not cost the job."""
    try:
        return selected(task, option, call)
    except Exception as error:
        logger.warning("The %s function of %s raised %s", option, task.name, class_name(type(error)))
        return None
