"""What cases measure with: throwaway servers, real workers and a few sums."""

import statistics
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from io import StringIO
from pathlib import Path

import psutil
from django.core.management import CommandError, call_command

from bench.jobs import marks
from celery_resilient.sending import wakeups
from tests.support.servers import MariaDB, Postgres, RabbitMQ, Redis
from tests.support.stack import Stack, eventually, sqlite_in

CASES = {}


def case(function=None, *, default=True):
    """Mark a function of a `Lab` that yields `Figure`s. One that is not `default` runs only by name."""
    if function is None:
        return lambda function: case(function, default=default)
    function.default = default
    CASES[function.__name__] = function
    return function


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    def __str__(self):
        decimals = 0 if abs(self.value) >= 100 or self.value == int(self.value) else 2
        value = f"{self.value:,.{decimals}f} {self.unit}"
        return f"  {self.what:<58} {value:<14} {self._goal():<22} {self.detail}".rstrip()

    def _goal(self):
        if self.at_least is not None:
            return f"{'met' if self.value >= self.at_least else 'MISSED'} (>= {self.at_least:g})"
        if self.at_most is not None:
            return f"{'met' if self.value <= self.at_most else 'MISSED'} (<= {self.at_most:g})"
        return ""


class Lab(ExitStack):
    """Servers start when they are first used. Databases sync their commits to disk, as in production."""

    def __init__(self, options):
        super().__init__()
        self.options, self.rounds = options, options.rounds

    def size(self, full):
        """A case's full size, scaled by --scale."""
        return max(1, round(full * self.options.scale))

    @cached_property
    def broker(self):
        return self.enter_context(RabbitMQ() if self.options.broker == "rabbitmq" else Redis())

    @cached_property
    def database(self):
        return self.enter_context((MariaDB if self.options.database == "mariadb" else Postgres)(durable=True))

    @contextmanager
    def folder(self):
        with tempfile.TemporaryDirectory(prefix="resilient-bench-") as folder:
            yield Path(folder)

    @contextmanager
    def stack(self, *modules, **options):
        """A `Stack` on an empty broker and a new, migrated database, which this process uses too."""
        with self.folder() as folder:
            on_sqlite = self.options.database == "sqlite"
            database = _in_wal_mode(sqlite_in(folder)) if on_sqlite else self.database.create_database()
            wakeups.flush(60)
            with Stack(
                folder, broker=self.broker.fresh_url(), database=database, modules=modules, **options
            ) as stack:
                yield stack


def start_worker(stack, *options, **settings):
    """A worker at Celery's default log level, which says nothing of jobs that succeed."""
    return stack.start_worker("-l", "WARNING", *options, wait=False, **settings)


def warm_worker(stack, jobs):
    """A worker that has run 200 of the module's `succeed` jobs."""
    worker = start_worker(stack)
    for number in range(200):
        jobs.succeed.delay(number)
    eventually(lambda: marks.count() == 200, timeout=60)
    return worker


def seconds_of(function, repeat=5):
    """The median time of a call."""
    times = []
    for _ in range(repeat):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def run_command(command):
    try:
        call_command("resilient", *command.split(), stdout=StringIO(), stderr=StringIO())
    except (CommandError, SystemExit):
        if command != "health":  # It is meant to fail on such a ledger.
            raise


def megabytes_of(pid):
    """The resident memory of a process and its children."""
    process = psutil.Process(pid)
    return sum(each.memory_info().rss for each in (process, *process.children(recursive=True))) / 2**20


def _in_wal_mode(database):
    return database | {"OPTIONS": database["OPTIONS"] | {"init_command": "PRAGMA journal_mode=WAL"}}
