"""Sending signals to jobs."""

import hashlib
import json
from typing import Any

from django.db.models import Q, QuerySet

from celery_resilient.core import states
from celery_resilient.core.text import label
from celery_resilient.core.workflows import LARGEST_SIGNAL, signal_name
from celery_resilient.steps import values
from django_celery_resilient.ledger import signals
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import Action, Job, Signal
from django_celery_resilient.operations import audit, bulk

RECEPTIVE = Q(state__in=(*states.PENDING, *states.EXECUTING))


def send(
    jobs: QuerySet[Job], name: str, value: Any = None, *, signal_id: object = None, actor: str = ""
) -> int:
    """Send a signal to the unfinished jobs, all or none, and count them. One with an `actor` is audited.

    Raises `ValueError` for a name or a value that cannot be stored, and `Job.DoesNotExist` if no job is
    unfinished. If one of the jobs has had a signal of this name and id, it does nothing.
    """
    name = signal_name(name)
    encoded, identity, using = _encoded(name, value), _identity(name, signal_id), write_alias()
    has_found, sent = False, 0
    with bulk.writing(using):
        pages = list(bulk.pages(jobs.using(using)))
        known = Signal.objects.using(using).filter(identity=identity)
        if identity and any(known.filter(job_id__in=page).exists() for page in pages):
            return 0
        for page in pages:
            found = list(Job.objects.using(using).filter(RECEPTIVE, pk__in=page).values_list("pk", flat=True))
            stored = signals.store(using, found, name, encoded, identity, label(actor))
            if actor:
                audit.record_jobs(using, Action.Verb.SIGNAL, stored, actor, signal=name)
            has_found, sent = has_found or bool(found), sent + len(stored)
        # The first of two equal signals may have come, and ended its job, since they were looked for.
        if has_found or (identity and any(known.filter(job_id__in=page).exists() for page in pages)):
            return sent
    raise Job.DoesNotExist(f"No unfinished job was selected to receive signal {name!r}.")


def typed_value(text: str) -> Any:
    """The value that a person means by `text`: JSON, or else the text itself. Raises `ValueError`."""
    text = text.strip()
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false", "null") else text or "null")
    except (ValueError, RecursionError) as error:
        if text.startswith(("{", "[", '"')):
            raise ValueError(f"The value looks like JSON, but is not valid: {error}") from None
        return text


def _encoded(name: str, value: Any) -> str:
    try:
        encoded = values.dumps(value)
    except Exception as error:
        raise ValueError(f"The value of signal {name!r} cannot be saved as JSON: {error}") from error
    if len(encoded) > LARGEST_SIGNAL:
        raise ValueError(
            f"The value of signal {name!r} has {len(encoded):,} bytes and the limit is {LARGEST_SIGNAL:,}: "
            "store it elsewhere and send a reference"
        )
    return encoded


def _identity(name: str, signal_id: object) -> str | None:
    if signal_id is None or not (text := str(signal_id).strip()):
        return None
    return hashlib.blake2s(ascii((name.casefold(), text)).encode(), digest_size=16).hexdigest()
