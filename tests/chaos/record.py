"""The record that the jobs keep of their own runs, in an append-only file apart from the ledger."""

import json
import os
import time
from dataclasses import dataclass

from tests.chaos.plan import value_of


@dataclass
class Run:
    job: str
    pid: int
    worker: int
    start: float
    end: float | None = None
    """None if it was cut short."""
    value: int | None = None
    """None unless it succeeded."""

    @property
    def failed(self):
        return self.end is not None and self.value is None


def perform(folder, job, inputs):
    """The body of every job."""
    _append(folder, "start", job.name)
    time.sleep(job.seconds)
    if any(_is_first(folder / f"{job.name}.failure{count}") for count in range(job.failures)):
        _append(folder, "end", job.name)
        raise ConnectionError("a planned failure")
    value = value_of(job.number, inputs)
    _append(folder, "end", job.name, value)
    return value


def _is_first(marker):
    """Failures are counted in files, so that they do not depend on the counters under test."""
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _append(folder, event, name, value=None):
    # One unbuffered write, which a kill cannot split. The monotonic clock is the same in every process.
    line = json.dumps([event, name, os.getpid(), os.getpgrp(), time.monotonic(), value])
    with (folder / "record").open("ab", buffering=0) as record:
        record.write(f"{line}\n".encode())


class Record:
    """The runs so far. `refresh` reads only what is new."""

    def __init__(self, folder):
        self._path, self._offset = folder / "record", 0
        self._path.touch()
        self._latest = {}
        self.runs, self.started, self.succeeded = [], set(), set()
        self.changed_at = time.monotonic()

    def refresh(self):
        with self._path.open("rb") as record:
            record.seek(self._offset)
            for line in record:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                self._take(*json.loads(line))

    def _take(self, event, name, pid, worker, when, value):
        self.changed_at = when
        if event == "start":
            self._latest[pid] = Run(name, pid, worker, when)
            self.runs.append(self._latest[pid])
            self.started.add(name)
        else:
            self._latest[pid].end, self._latest[pid].value = when, value
            if value is not None:
                self.succeeded.add(name)
