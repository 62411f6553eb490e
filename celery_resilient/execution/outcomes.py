"""Results and errors in the form in which the ledger keeps them until Celery has been notified."""

import json
from typing import Any

from celery import Task
from celery.exceptions import Ignore
from kombu import serialization
from kombu.exceptions import EncodeError

from celery_resilient.core import encryption
from celery_resilient.core.records import Outcome
from celery_resilient.core.states import State
from celery_resilient.ledger import ledger
from celery_resilient.outages import retry_until_available

IGNORED = Outcome(State.SUCCEEDED, b"ignored")
_TOO_LARGE = Outcome(State.SUCCEEDED, b"too large")
"""Celery is notified from memory. Only if that is cut short is the result lost."""


def of_result(task: Task, result: object, *, needed: bool, kept: bool = False) -> Outcome:
    """Serialise a result as a job's outcome.

    Raises `EncodeError` if the result cannot be serialised, and a backend or a successor needs it.

    A result that is to be `kept` in the ledger must also fit there.
    """
    errors = []
    for serializer in (task.backend.serializer, task.serializer):
        try:
            content_type, encoding, data = serialization.dumps(task.backend.prepare_value(result), serializer)
            body = data.encode(encoding) if isinstance(data, str) else data
        except Exception as error:
            errors.append(error)
        else:
            stored = encryption.encrypt(f"{content_type} {encoding}\n".encode() + body)
            fits = retry_until_available(ledger().storage.fits, len(stored))
            if kept and not fits:
                raise EncodeError(f"the result has {len(stored):,} bytes, too many for the ledger's database")
            return Outcome(State.SUCCEEDED, stored) if fits else _TOO_LARGE
    if needed or kept:
        raise errors[0] if isinstance(errors[0], EncodeError) else EncodeError(errors[0])
    return Outcome(State.SUCCEEDED)


def of_error(error: BaseException, message: str) -> bytes:
    kind = type(error)
    fields = {"exc_module": kind.__module__, "exc_type": kind.__qualname__, "exc_message": [message]}
    return encryption.encrypt(json.dumps(fields).encode())


def repeat(task: Task, outcome: Outcome) -> Any:
    """Return or raise what the body once did."""
    outcome = outcome._replace(value=encryption.decrypt(outcome.value))
    if outcome.state is not State.SUCCEEDED:
        raise task.backend.exception_to_python(json.loads(outcome.value))
    if outcome == IGNORED:
        raise Ignore
    if outcome == _TOO_LARGE:
        raise EncodeError("the result was too large for the ledger's database to keep")
    return value_of(outcome.value)


def value_of(stored: bytes) -> Any:
    """The result that `of_result` serialised. A job that ended in `Ignore` has None."""
    stored = encryption.decrypt(stored)
    if not stored or stored == IGNORED.value:
        return None
    head, _, body = stored.partition(b"\n")
    content_type, encoding = head.decode().split()
    return serialization.loads(body, content_type, encoding, force=True)
