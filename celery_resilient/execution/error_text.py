"""Errors as text that is fit to store and to show."""

import json
import traceback
from collections.abc import Iterable, Sequence

from celery_resilient.classify import class_name
from celery_resilient.core.records import ErrorInfo
from celery_resilient.core.text import capped, label, storable
from celery_resilient.execution import tracebacks
from celery_resilient.masking import mask_text

UNPRINTABLE = "<str() of the error failed>"
WITHHELD = "(message hidden: the job has secrets)"
LONGEST_MESSAGE = 4_000
LONGEST_TRACEBACK = 32_000
_LONGEST_SECRET = 4_000


def shown(text: str, limit: int, secrets: Iterable[str] = ()) -> str:
    """Any text, fit to store and to show."""
    # Capping twice bounds the work of masking, and drops a secret that the first cut has split.
    return capped(storable(mask_text(capped(text, limit + 2 * _LONGEST_SECRET), secrets)), limit)


def error_info(error: BaseException, secrets: Sequence[str] = ()) -> ErrorInfo:
    """The error with its message, in which `secrets` and whatever looks like a credential are masked."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # The project's own innermost function says more than a library's. Line numbers move with each deploy.
    own = [frame for frame in frames if not tracebacks.is_library(frame.f_code.co_filename)] or frames
    place = f"{own[-1].f_globals.get('__name__')}.{own[-1].f_code.co_qualname}" if own else ""
    return ErrorInfo(
        error_type=label(class_name(type(error))),
        error_message=shown(message_of(error), LONGEST_MESSAGE, secrets),
        traceback=shown(tracebacks.formatted(error), LONGEST_TRACEBACK, secrets),
        place=label(place),
    )


def withheld(info: ErrorInfo, frames: str) -> ErrorInfo:
    """Move the texts that have the error's messages to the payload.

    Its type stays, and `frames` is its traceback.
    """
    return info._replace(
        error_message=WITHHELD,
        traceback=shown(frames, LONGEST_TRACEBACK),
        error_payload=json.dumps([info.error_message, info.traceback]),
    )


def revealed(info: ErrorInfo) -> ErrorInfo:
    """The reverse of `withheld`."""
    if info.error_payload is None:
        return info
    message, whole_traceback = json.loads(info.error_payload)
    return info._replace(error_message=message, traceback=whole_traceback, error_payload=None)


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return UNPRINTABLE
