"""Each contender drains a full queue of one kind of job with two processes, and gives its jobs a second."""

import statistics
from importlib import import_module

from bench.jobs import marks
from bench.lab import Figure, start_worker
from tests.support.stack import eventually

WARM_UP = 0.1


def celery(module, *, pool="prefork", workers=1, concurrency=2, arguments=(), **options):
    def rate(lab, job, count):
        with lab.stack(module, **options) as stack:
            task = getattr(import_module(module), job)
            with stack.app.producer_or_acquire() as producer:
                for number in range(count):
                    task.apply_async((number, *arguments), producer=producer)
            for _ in range(workers):
                start_worker(stack, pool=pool, concurrency=concurrency)
            return drain(stack, job, count)

    return rate


def dramatiq(lab, job, count):
    with lab.stack() as stack:
        _send(stack, "bench.jobs.dramatiq", job, count)
        stack.start("-m", "dramatiq", "bench.jobs.dramatiq", "--processes", "2")
        return drain(stack, job, count)


def dbos(concurrency):
    def rate(lab, job, count):
        with lab.stack() as stack:
            env = {"WORKFLOWS_AT_ONCE": str(concurrency), "JOB": job}
            _send(stack, "bench.jobs.dbos", job, count, env)
            for _ in range(2):
                stack.start("-m", "bench.jobs.dbos", env=env)
            return drain(stack, job, count)

    return rate


resilient = celery("bench.jobs.resilient")


def drain(stack, job, jobs):
    """Jobs a second once the processes are warm."""
    runs_each = 3 if job == "retry" else 1
    count = jobs * runs_each
    try:
        eventually(lambda: marks.count() >= count, timeout=60 + count / 10)
    except AssertionError as error:
        raise SystemExit(f"only {marks.count()} of {count} runs happened:\n{stack.logs()}") from error
    times = marks.read()[int(count * WARM_UP) : count]
    return (len(times) - 1) / (times[-1] - times[0]) / runs_each


def race(lab, job, count, peers, ours=None):
    """Yield the median of our rate over each peer's.

    `peers` maps a name to a contender and a goal, and `ours` a name to a contender.
    """
    ours = ours or {"celery-resilient": resilient}
    peers = {name: peer for name, peer in peers.items() if _takes_part(lab.options, name)}
    everyone = ours | {name: contender for name, (contender, _) in peers.items()}
    rounds = [
        {name: contender(lab, job, lab.size(count)) for name, contender in everyone.items()}
        for _ in range(lab.rounds)
    ]
    for own in ours:
        yield Figure(own, statistics.median(rates[own] for rates in rounds), "jobs/s")
        for name, (_, goal) in peers.items():
            ratios = sorted(rates[own] / rates[name] for rates in rounds)
            theirs = statistics.median(rates[name] for rates in rounds)
            detail = f"{ratios[0]:.2f} to {ratios[-1]:.2f}; theirs {theirs:,.0f} jobs/s"
            yield Figure(f"  beside {name}", statistics.median(ratios), "times", at_least=goal, detail=detail)


def _takes_part(options, name):
    family = name.split()[0].lower()
    can_run = {"dramatiq": options.broker == "redis", "dbos": options.database == "postgres"}.get(
        family, True
    )
    return can_run and (options.peers is None or family in (*options.peers, "plain"))


def _send(stack, module, job, count, env=()):
    sender = stack.start("-m", module, job, str(count), env=env)
    if sender.process.wait():
        raise SystemExit(sender.log)
