"""Each contender drains a full queue of one kind of job with two processes, and gives its jobs a second."""

import statistics
from importlib import import_module

from celery import group

from bench.jobs import marks
from bench.lab import Figure, start_worker
from celery_resilient.sending import wakeups
from tests.support.stack import eventually

WARM_UP = 0.1


def celery(module, *, task=None, pool="prefork", workers=1, concurrency=2, arguments=(), **options):
    def rate(lab, job, count):
        with lab.stack(module, **options) as stack:
            fill(getattr(import_module(module), task or job), count, arguments)
            for _ in range(workers):
                start_worker(stack, pool=pool, concurrency=concurrency)
            return drain(stack, job, count)

    return rate


def celery_with_producer(module):
    """The worker is running, a third process sends as fast as it can, and results are stored in Redis."""

    def rate(lab, job, count):
        with lab.stack(module, backend=lab.broker.fresh_url()) as stack:
            stack.start_worker("-l", "WARNING", wait=False)
            eventually(lambda: stack.app.control.ping(limit=1), timeout=60)
            stack.start("-m", "bench.producer", module, job, str(count))
            return drain(stack, job, count)

    return rate


def dbos_with_producer(lab, job, count):
    with lab.stack() as stack:
        env = {"WORKFLOWS_AT_ONCE": "64"}
        send_from_module(stack, "bench.jobs.dbos", job, 2, env)
        for _ in range(2):
            stack.start("-m", "bench.jobs.dbos", env=env)
        eventually(lambda: marks.count() == 2, timeout=60)
        stack.start("-m", "bench.jobs.dbos", job, str(count), env=env)
        return drain(stack, job, count)


def procrastinate(lab, job, count):
    with lab.stack() as stack:
        send_from_module(stack, "bench.jobs.procrastinate", job, count)
        for _ in range(2):
            stack.start("-m", "bench.jobs.procrastinate")
        return drain(stack, job, count)


def dramatiq(lab, job, count):
    with lab.stack() as stack:
        send_from_module(stack, "bench.jobs.dramatiq", job, count)
        stack.start("-m", "dramatiq", "bench.jobs.dramatiq", "--processes", "2")
        return drain(stack, job, count)


def dbos(concurrency):
    def rate(lab, job, count):
        with lab.stack() as stack:
            env = {"WORKFLOWS_AT_ONCE": str(concurrency), "JOB": job}
            send_from_module(stack, "bench.jobs.dbos", job, count, env)
            for _ in range(2):
                stack.start("-m", "bench.jobs.dbos", env=env)
            return drain(stack, job, count)

    return rate


resilient = celery("bench.jobs.resilient")


def fill(task, count, arguments=()):
    """Send the jobs as a project would, and wait for their wake-ups to reach the broker."""
    group(task.s(number, *arguments) for number in range(count)).delay()
    wakeups.flush(60)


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


def race(lab, job, count, peers, ours=None, higher_goals=()):
    """Yield the median of our rate over each peer's.

    `peers` maps a name to a contender and a goal, and `ours` a name to a contender. `higher_goals` maps
    names in `ours` to goals of their own.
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
            at_least = dict(higher_goals).get(own, goal)
            theirs = statistics.median(rates[name] for rates in rounds)
            detail = f"{ratios[0]:.2f} to {ratios[-1]:.2f}; theirs {theirs:,.0f} jobs/s"
            yield Figure(
                f"  beside {name}", statistics.median(ratios), "times", at_least=at_least, detail=detail
            )


def _takes_part(options, name):
    family = name.split()[0].rstrip(",").lower()
    on_postgres = options.database == "postgres"
    needs = {"dramatiq": options.broker == "redis", "dbos": on_postgres, "procrastinate": on_postgres}
    can_run = needs.get(family, True)
    return can_run and (options.peers is None or family in (*options.peers, "plain"))


def send_from_module(stack, module, job, count, env=()):
    sender = stack.start("-m", module, job, str(count), env=env)
    if sender.process.wait():
        raise SystemExit(sender.log)
