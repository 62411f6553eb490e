"""The loop that each of a worker's background threads runs, and its handling of errors."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from celery_resilient import outages
from celery_resilient.core import clock
from celery_resilient.ledger import LedgerUnavailable

logger = logging.getLogger("celery_resilient")

_AFTER_OUTAGE, _AFTER_FAULT = 0.5, 2.0


class Loop:
    """Does a round, sleeps for as long as the round says or until it is woken, and does another."""

    def __init__(self) -> None:
        self._stopping = False
        self._woken = threading.Event()
        self._pause = 0.0
        self.last_round_at = clock.now()
        name = f"resilient-{type(self).__name__.lower()}"
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def round(self) -> float:
        """Do one round of work, and return the seconds to sleep before the next."""
        raise NotImplementedError

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()

    def stop(self, timeout: float) -> None:
        self._stopping = True
        self.wake()
        self._thread.join(timeout)

    def _run(self) -> None:
        while not self._stopping:
            self._woken.clear()
            if failed := log_errors(self._do_round):
                time.sleep(failed)
            elif self._pause and not self._stopping:
                self._woken.wait(self._pause)

    def _do_round(self) -> None:
        self._pause = max(self.round(), 0)
        self.last_round_at = clock.now()


def log_errors(work: Callable[..., object], *args: Any) -> float:
    """Do a thread's work. Return 0, or if it failed, the seconds to wait so that the thread does not spin."""
    try:
        work(*args)
    except LedgerUnavailable as error:
        outages.database.failed(error)
        return _AFTER_OUTAGE
    except Exception:
        logger.exception("A background thread of the ledger met an error, and will go on")
        return _AFTER_FAULT
    return 0


def wait_until(condition: Callable[[], object], timeout: float) -> None:
    give_up = time.monotonic() + timeout
    while not condition() and time.monotonic() < give_up:
        time.sleep(0.01)
