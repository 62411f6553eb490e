"""Waiting out an outage without spinning, and without flooding the log."""

import logging
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from celery_resilient.ledger import LedgerUnavailable
from celery_resilient.masking import mask_text

P = ParamSpec("P")
T = TypeVar("T")

logger = logging.getLogger("celery_resilient")

_REMINDER = 60
_LONGEST_PAUSE = 1.0


class Outage:
    """Logs that something is away, at most once a minute however it flaps, and then that it is back."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._quiet_until = 0.0
        self._is_logged = False

    def failed(self, error: BaseException) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until, self._is_logged = now + _REMINDER, True
            logger.warning("%s is away, so tracked jobs wait: %s", self._what, mask_text(str(error)).strip())

    def over(self) -> None:
        if self._is_logged:
            self._is_logged = False
            logger.warning("%s is back.", self._what)


database, broker = Outage("The ledger's database"), Outage("The broker")


def retry_until_available(call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Make a ledger call, again and again until the database answers."""
    pause = 0.0
    while True:
        try:
            result = call(*args, **kwargs)
        except LedgerUnavailable as error:
            # The first failure is often only a connection that the server closed while it was idle.
            if pause:
                database.failed(error)
            time.sleep(pause)
            pause = min(pause * 2 or 0.05, _LONGEST_PAUSE)
        else:
            database.over()
            return result
