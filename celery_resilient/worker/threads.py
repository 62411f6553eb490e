"""The shape that a worker's background threads share."""

import logging
import threading
from collections.abc import Callable

from celery_resilient import outages
from celery_resilient.ledger import LedgerAway

logger = logging.getLogger("celery_resilient")

_AFTER_OUTAGE, _AFTER_FAULT = 0.5, 5.0


class Loop:
    """Does a round, sleeps for as long as the round says or until it is woken, and does another."""

    def __init__(self) -> None:
        self.stopping = False
        self._woken = threading.Event()
        self._thread = threading.Thread(
            target=self._run, name=f"resilient-{type(self).__name__.lower()}", daemon=True
        )

    def round(self) -> float:
        raise NotImplementedError

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()

    def stop(self, patience: float | None) -> None:
        self.stopping = True
        self.wake()
        self._thread.join(patience)

    def _run(self) -> None:
        while not self.stopping:
            self._woken.clear()
            self._woken.wait(contained(self.round))


def contained(work: Callable[[], float]) -> float:
    """Do a thread's work and return the seconds to its next. No error ends the thread or makes it spin."""
    try:
        return work()
    except LedgerAway as error:
        outages.database.failed(error)
        return _AFTER_OUTAGE
    except Exception:
        logger.exception("A background thread of the ledger met an error, and will go on")
        return _AFTER_FAULT
