"""Messages too large for the ledger's database. Plain Celery runs them, and a failure leaves a letter."""

from collections.abc import Callable
from typing import Any

from celery.exceptions import Ignore, Reject, Retry
from celery.utils.imports import symbol_by_name
from celery.worker.request import Request

from celery_resilient.core.decision import Reason
from celery_resilient.core.records import ErrorInfo, Job
from celery_resilient.worker import strangers
from celery_resilient.worker.delivery import Delivery

WHY = "the message is too large for the ledger's database, so it was not kept"

ON_FAILURE = "resilient_on_failure"
"""The attribute of Kombu's message that holds what to call with the job's final error."""


def bury(delivery: Delivery, job: Job, reason: Reason, failure: ErrorInfo) -> bool:
    """Make a letter of what the ledger can keep, which is not enough for a replay."""
    job.labels = job.labels._replace(replayable=False)
    emptied = delivery._replace(message=delivery.message._replace(body=b""))
    return strangers.bury(emptied, job, reason, failure, WHY)


def request_class(project: type[Request] | str) -> type[Request]:
    own = symbol_by_name(project)
    return _Unkept if own is Request else type("Request", (_Unkept, own), {})


class _Unkept(Request):
    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> None:
        super().on_failure(exc_info, *args, **kwargs)
        error = getattr(exc_info.exception, "exc", exc_info.exception)
        requeued = isinstance(error, Reject) and error.requeue
        if not (requeued or isinstance(error, (Retry, Ignore, *self.task.throws))):
            record: Callable[[BaseException], None] = getattr(self.message, ON_FAILURE)
            record(error)
