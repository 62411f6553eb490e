"""`self.progress`: the body only notes its latest report, and a timer writes it to the ledger."""

import threading
from collections.abc import Callable
from contextlib import suppress

from celery_resilient.core.records import ProgressReport
from celery_resilient.ledger import LedgerUnavailable
from celery_resilient.outages import retry_until_available

_WRITE_EVERY = 0.5
_LARGEST = 2**63 - 1


def checked(done: int, total: int | None, note: object) -> ProgressReport:
    if not (isinstance(done, int) and 0 <= done <= _LARGEST):
        done = _count(done, "done")
    if not (total is None or (isinstance(total, int) and 0 <= total <= _LARGEST)):
        total = _count(total, "total")
    return ProgressReport(done, total, "" if note is None else str(note))


def _count(value: object, name: str) -> int:
    """A whole number of another type, such as 3.0 or one of NumPy's."""
    with suppress(TypeError, ValueError, OverflowError):
        if 0 <= (count := int(value)) <= _LARGEST and count == value:  # type: ignore[call-overload]
            return int(count)
    raise ValueError(f"`{name}` of progress() must be a whole number from 0 up, not {value!r}")


class Reporter:
    """Keeps one job's latest report until it is written."""

    def __init__(self, write: Callable[[ProgressReport], None], *, in_background: bool) -> None:
        self._write, self._in_background = write, in_background
        self._latest: ProgressReport | None = None
        self._written: ProgressReport | None = None
        self._timer: threading.Timer | None = None
        self._writing = threading.Lock()

    def note(self, report: ProgressReport) -> None:
        self._latest = report
        if self._timer is None and self._in_background:
            self._start_timer()

    def flush(self) -> None:
        """Write the latest report now."""
        if timer := self._timer:
            timer.cancel()
        self._timer = None
        retry_until_available(self._write_latest)

    def _start_timer(self) -> None:
        self._timer = timer = threading.Timer(_WRITE_EVERY, self._on_timer)
        timer.daemon = True
        timer.start()

    def _on_timer(self) -> None:
        with suppress(LedgerUnavailable):
            self._write_latest()
        self._timer = None
        if self._latest is not self._written:
            self._start_timer()

    def _write_latest(self) -> None:
        with self._writing:
            if (report := self._latest) and report is not self._written:
                self._write(report)
                self._written = report
