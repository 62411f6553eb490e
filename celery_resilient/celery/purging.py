"""Celery's purge, extended to the jobs whose messages it would have found in the broker."""

import functools
import logging
from collections.abc import Callable, Collection
from typing import Any

from celery import Celery
from celery.app.control import Control

from celery_resilient.execution import describe
from celery_resilient.ledger import is_installed, ledger

logger = logging.getLogger("celery_resilient")


def purge(app: Celery, queues: Collection[str]) -> tuple[int, str]:
    """Cancel the queues' new jobs. Return their number, and a report that may be empty.

    Retries and timers stay, as they do in Celery, where workers hold them.
    """
    if not (is_installed() and ledger().storage.is_configured()):
        return 0, ""
    cancelled, left = ledger().revocations.purge(describe.app_name(app), queues)
    report = f"Queued jobs cancelled in the ledger: {cancelled:,}."
    if left:
        report += f" Retries, timers and held jobs that will still run: {left:,}."
        report += " `manage.py resilient purge` cancels those."
    return cancelled, report if cancelled or left else ""


def _with_ledger(original: Callable[..., int]) -> Callable[..., int]:
    @functools.wraps(original)
    def purge_both(control: Any, *args: Any, **kwargs: Any) -> int:
        messages = original(control, *args, **kwargs)
        cancelled, report = purge(control.app, list(control.app.amqp.queues.consume_from))
        if report:
            logger.warning(report)
        return max(messages, cancelled)  # A queued job's wake-up is among the messages.

    return purge_both


Control.purge = Control.discard_all = _with_ledger(Control.purge)
