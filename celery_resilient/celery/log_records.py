"""Keeps the errors and results of a job that has secrets out of Celery's own log records."""

import logging
from typing import Any

from celery.exceptions import ChordError

from celery_resilient.execution.context import JobContext, current
from celery_resilient.execution.error_text import WITHHELD
from celery_resilient.masking import MASK, mask_result

_BACKENDS = ("celery.backends.base", "celery.backends.redis")


def install() -> None:
    logging.getLogger("celery.app.trace").addFilter(_filter_tracer)
    for name in _BACKENDS:
        logging.getLogger(name).addFilter(_filter_backend)


def _filter_tracer(record: logging.LogRecord) -> bool:
    """The tracer formats its message from one dictionary, which is also the record's `data`."""
    context, fields = current.get(), record.args
    if context is not None and isinstance(fields, dict):
        if "return_value" in fields:
            _hide_result(context, fields)
        elif "exc" in fields:
            _hide_error(context, fields, record)
    return True


def _hide_result(context: JobContext, fields: dict[str, Any]) -> None:
    # A worker has masked the arguments already, and the caller of `now()` has not.
    if (fields["return_value"] != "None" or context.job.inline) and context.result_may_be_secret:
        fields.update(return_value=MASK, args=MASK, kwargs=MASK)
    else:
        fields["return_value"] = mask_result(fields["return_value"])


def _hide_error(context: JobContext, fields: dict[str, Any], record: logging.LogRecord) -> None:
    stop = context.attempt.stopped
    if not (context.secrets.exist or (stop and stop.record.error.error_payload)):
        return
    if stop and fields["exc"] == stop.record.why:  # A retry is logged with its decision.
        return
    error = stop and stop.record.error
    frames = error.traceback if error else ""
    fields.update(exc=f"{error.error_type} {WITHHELD}" if error else WITHHELD, traceback=frames)
    fields.update(args=MASK, kwargs=MASK)
    if record.exc_info:
        record.exc_info, record.exc_text = None, frames


def _filter_backend(record: logging.LogRecord) -> bool:
    """Leave only the error's type in a backend's log record that may quote a secret.

    A chord's error quotes that of a member, which may be another job than the one that logs it.
    """
    context, error = current.get(), record.exc_info and record.exc_info[1]
    if context and error and (isinstance(error, ChordError) or context.secrets.exist):
        record.msg, record.args = (
            "The result backend met %s for %s[%s]",
            (
                type(error).__name__,
                context.task.name,
                context.job.labels.task_id,
            ),
        )
        record.exc_info = None
    return True
