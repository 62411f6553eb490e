import time

import psutil
from django.db import connection

from bench import seeding
from bench.jobs import marks, resilient
from bench.lab import Figure, case, megabytes_of, warm_worker
from django_celery_resilient import times
from django_celery_resilient.models import DeadLetter, Job
from django_celery_resilient.operations import batches
from tests.support.stack import eventually

A_DAY = 86400
MOST_GROWTH = 25

_BURY = """INSERT INTO resilient_dead_letter (
        job_id, {labels}, status, reason, why, step, kind, error_type, error_message, traceback, place,
        errbacks_ran, timed_out, completed, created_at, died_at
    )
    SELECT id, {labels}, 'open', 'permanent', '', '', 'bench', 'KeyError', '', '', '',
        FALSE, FALSE, FALSE, created_at, created_at
    FROM resilient_job WHERE state = 'dead'"""
_LABELS = ("app", "task_id", "task_name", "queue", "policy", "partition", "arguments", "replayable")


@case
def replay(lab):
    """100,000 letters replayed by a batch, and by the command, while a worker goes on"""
    count = lab.size(100_000)
    with lab.stack(resilient) as stack:
        worker = warm_worker(stack, resilient)
        _bury(count)
        batches.start({})
        unresolved = DeadLetter.objects.exclude(status="resolved")
        yield from _watched("batch", count, worker, lambda: not unresolved.exists())
    with lab.stack(resilient) as stack:
        warm_worker(stack, resilient)
        (_, least), (took, peak) = (_run_the_command(stack, size) for size in (max(count // 100, 1), count))
        yield Figure("command: speed", count / took, "rows/s")
        yield Figure("command: memory beyond a run of 1% the size", peak - least, "MB", at_most=MOST_GROWTH)


@case
def prune(lab):
    """1,000,000 finished jobs pruned by a worker that goes on"""
    count = lab.size(1_000_000)
    with lab.stack(resilient) as stack:
        worker = warm_worker(stack, resilient)
        _seed(count, state="succeeded", due_at=times.now(-A_DAY), message=None)
        due = Job.objects.filter(state="succeeded", due_at__lt=times.now()).order_by("due_at")
        yield from _watched("pruning", count, worker, lambda: not due.values_list("pk")[:1])


def _watched(what, count, worker, is_over):
    """Send ordinary jobs until the work is over, and see how late they start."""
    began, before, sent = time.monotonic(), megabytes_of(worker.pid), 0
    peak = before
    while not (sent and is_over()):
        resilient.punctual.delay(time.time())
        sent, peak = sent + 1, max(peak, megabytes_of(worker.pid))
        time.sleep(0.25)
    yield Figure(f"{what}: speed", count / (time.monotonic() - began), "rows/s")
    yield Figure(f"{what}: growth of the worker's memory", peak - before, "MB", at_most=MOST_GROWTH)
    # The other jobs mark the time of day, which sorts after any lateness.
    eventually(lambda: sum(mark < A_DAY for mark in marks.read()) == sent)
    yield Figure(f"{what}: longest wait of an ordinary job", 1000 * marks.read()[sent - 1], "ms")


def _run_the_command(stack, count):
    """Its seconds, and its peak of memory."""
    _bury(count)
    began = time.monotonic()
    command, peak = stack.start("-m", "django", "resilient", "replay", "--all"), 0
    process = psutil.Process(command.pid)
    while command.alive:
        peak = max(peak, process.memory_info().rss / 2**20)
        time.sleep(0.02)
    assert f"Letters replayed: {count:,}" in command.log, command.log
    return time.monotonic() - began, peak


def _seed(count, **fields):
    seeding.park(resilient.succeed, (0,), count, time.time() + A_DAY, waiting_for=None, **fields)


def _bury(count):
    _seed(count, state="dead", due_at=None)
    with connection.cursor() as cursor:
        cursor.execute(_BURY.format(labels=", ".join(map(connection.ops.quote_name, _LABELS))))
