"""The hard kill of a prefork child whose body does not stop after its timeout.

It is armed inside the child, by a thread of `faulthandler` that needs no GIL. So it covers only the
time in the body, follows each step's own timeout, and leaves the stack at which the body was stuck.

Each child has a file that outlives it: the tag of its running attempt, a line with the step, and that stack.
"""

import faulthandler
import json
import mmap
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NoReturn

from celery import signals

from celery_resilient.core.decision import Cause
from celery_resilient.core.records import Interruption
from celery_resilient.execution import subprocesses
from celery_resilient.execution.subprocesses import TAG_SIZE


class HardKill:
    def __init__(self, path: Path) -> None:
        self.tags = subprocesses.Tags()
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
            os.write(file, bytes(TAG_SIZE))
            # Mapped, so that noting the tag costs a job no system call.
            self._tag = memoryview(mmap.mmap(file, TAG_SIZE)).cast("Q")
            self._file: int | None = file
        except OSError:
            self._tag = memoryview(bytearray(TAG_SIZE)).cast("Q")
            self._file = None  # The kill still happens, and counts as a crash.
        self._path = path
        signals.worker_process_shutdown.connect(self._remove_file, weak=False)

    @property
    def attempt_tag(self) -> int:
        return self._tag[0]

    @attempt_tag.setter
    def attempt_tag(self, tag: int) -> None:
        self._tag[0] = tag

    def arm(self, seconds: float, step: str) -> None:
        self._write(step)
        faulthandler.dump_traceback_later(seconds, file=self._file or sys.__stderr__ or 2, exit=True)

    def disarm(self) -> None:
        faulthandler.cancel_dump_traceback_later()

    def kill_now(self, step: str, stack: str) -> NoReturn:
        with suppress(OSError):
            self._write(step, f"The body had stopped, but left threads running.\n{stack}")
        os._exit(1)

    def _remove_file(self, **_kwargs: object) -> None:
        if not self.attempt_tag:
            self._path.unlink(missing_ok=True)

    def _write(self, step: str, stack: str = "") -> None:
        if self._file is not None:
            os.ftruncate(self._file, TAG_SIZE)
            os.write(self._file, f"{json.dumps(step)}\n{stack}".encode(errors="replace"))


@cache
def of_process(folder: str, pid: int) -> HardKill:
    return HardKill(Path(folder, str(pid)))


def kill_report(folder: str, pid: int) -> Interruption | None:
    """End the subprocesses of a dead child's attempt, and return its report if the hard kill ended it.

    Call it only for a child that is dead or about to be killed: one that still lives is ended with them.
    It waits until they have gone, which takes a second for one that ignores SIGTERM.
    """
    path = Path(folder, str(pid))
    try:
        left = path.read_bytes()
        path.unlink()
    except OSError:
        return None
    subprocesses.end_noted(left)
    step, _, stack = left[TAG_SIZE:].decode(errors="replace").partition("\n")
    if not stack:
        return None
    why = "timed out, and its process was killed because the body did not stop"
    return Interruption(Cause.TIMEOUT, why, stack, json.loads(step))
