"""The record that the jobs keep of their own runs, in an append-only file apart from the ledger."""

import json
import os
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

from tests.chaos.plan import value_of
from tests.project import config

FLOWS = "flows"
"""The workload of single jobs, chains and chords, which every run has."""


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
    workload: str = FLOWS
    notes: dict = field(default_factory=dict)

    @property
    def failed(self):
        return self.end is not None and self.value is None


@contextmanager
def running(workload, name, **notes):
    """Record the block as a run. If it raises nothing it has succeeded, with the `value` that it set."""
    run = SimpleNamespace(value=True)
    _append("start", name, [workload, notes])
    try:
        yield run
    except BaseException:
        _append("end", name, None)
        raise
    _append("end", name, run.value)


def perform(job, inputs):
    """The body of every job of a flow."""
    with running(FLOWS, job.name) as run:
        time.sleep(job.seconds)
        if fails_as_planned(job.name, job.failures):
            raise ConnectionError("a planned failure")
        run.value = value_of(job.number, inputs)
    return run.value


def fails_as_planned(name, failures):
    """True for the first `failures` calls with this name."""
    return any(_is_first(_folder() / f"{name}.failure{count}") for count in range(failures))


def _folder():
    return Path(config.read()["folder"], "jobs")


def _is_first(marker):
    """Failures are counted in files, so that they do not depend on the counters under test."""
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _append(event, name, value):
    # One unbuffered write, which a kill cannot split. The monotonic clock is the same in every process.
    line = json.dumps([event, name, os.getpid(), os.getpgrp(), time.monotonic(), value])
    with (_folder() / "record").open("ab", buffering=0) as record:
        record.write(f"{line}\n".encode())


class Record:
    """The runs so far. `refresh` reads only what is new."""

    def __init__(self, folder):
        self._path, self._offset = folder / "record", 0
        self._path.touch()
        self._open = {}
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
            self._open[pid, name] = Run(name, pid, worker, when, workload=value[0], notes=value[1])
            self.runs.append(self._open[pid, name])
            self.started.add(name)
        else:
            run = self._open.pop((pid, name))
            run.end, run.value = when, value
            if value is not None and run.workload == FLOWS:
                self.succeeded.add(name)
