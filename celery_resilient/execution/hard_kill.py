"""The hard kill of a prefork child whose body does not stop after its timeout.

It is armed inside the child, by a thread of `faulthandler` that needs no GIL. So it covers only the
time in the body, follows each step's own timeout, and leaves the stack at which the body was stuck.
"""

import faulthandler
import json
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from celery import signals

from celery_resilient.core.decision import Cause
from celery_resilient.core.records import Interruption


class HardKill:
    def __init__(self, path: Path) -> None:
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            self._file: int | None = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        except OSError:
            self._file = None  # The kill still happens, and counts as a crash.
        signals.worker_process_shutdown.connect(lambda **_: path.unlink(missing_ok=True), weak=False)

    def arm(self, seconds: float, step: str) -> None:
        if self._file is not None:
            os.ftruncate(self._file, 0)
            os.write(self._file, json.dumps(step).encode() + b"\n")
        faulthandler.dump_traceback_later(seconds, file=self._file or sys.__stderr__ or 2, exit=True)

    def disarm(self) -> None:
        faulthandler.cancel_dump_traceback_later()


@cache
def of_process(folder: str, pid: int) -> HardKill:
    return HardKill(Path(folder, str(pid)))


def last_words(folder: str, pid: int) -> Interruption | None:
    """What a dead child left, if its hard_kill ended it."""
    path = Path(folder, str(pid))
    with suppress(OSError):
        step, _, stack = path.read_text(errors="replace").partition("\n")
        path.unlink()
        if stack:
            why = "timed out, and its process was killed because the body did not stop"
            return Interruption(Cause.TIMEOUT, why, stack, json.loads(step))
    return None
