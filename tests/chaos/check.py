"""Judging a run: by what the jobs recorded, and by what was killed when."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations, pairwise

from tests.chaos.plan import right_values

COMMIT_WITHIN = 2.0
"""Seconds after a body's end in which a kill can explain a second run. The database's downtime is added."""
RECONNECT_WITHIN = 1.0

FAULTS = ("lost", "stuck", "overlapping", "unexplained", "wrong")


@dataclass
class Kill:
    target: str
    pid: int | None
    at: float
    over: float = float("inf")
    """When the signal had been sent, or the server was back."""


@dataclass
class Evidence:
    flows: list
    runs: list
    kills: list
    ledger: dict = field(default_factory=dict)
    """Each job's state."""
    broker: dict = field(default_factory=dict)
    """Each job's fate, if it is "held" or "dropped"."""
    results: dict = field(default_factory=dict)
    """What the result backend has for the last job of each chain and chord."""


def check(evidence):
    """Return the names of the jobs under each finding. Those in `FAULTS` break the promise."""
    findings, runs_of, values = defaultdict(list), defaultdict(list), right_values(evidence.flows)
    for run in sorted(evidence.runs, key=lambda run: run.start):
        runs_of[run.job].append(run)
    done = {run.job for run in evidence.runs if run.value is not None}
    witness = Witness(evidence)
    for flow in evidence.flows:
        for job in flow.jobs:
            runs = runs_of[job.name]
            found = [_fate(job, runs, done, evidence), *witness.repeats(job, runs)]
            found += ["overlapping" for pair in combinations(runs, 2) if witness.overlap(*pair)]
            seen = {run.value for run in runs if run.value is not None}
            if job is flow.jobs[-1] and flow.shape != "single" and found[0] == "succeeded":
                seen.add(evidence.results.get(job.name))
                found += [f"finished {flow.shape}"] if seen == {values[job.name]} else []
            found += ["wrong"] if seen - {values[job.name]} else []
            for finding in found:
                findings[finding].append(job.name)
    return findings


def _fate(job, runs, done, evidence):
    state, message = evidence.ledger.get(job.name), evidence.broker.get(job.name)
    if state not in (None, "succeeded"):
        return "stuck"
    if job.name in done:
        return "succeeded"
    if not done.issuperset(job.inputs):
        return "never due"  # The fault is counted at the job that it waits for.
    if message == "held":
        return "stuck"
    return "dropped" if message == "dropped" and state is None and not runs else "lost"


class Witness:
    """Ties runs to kills."""

    def __init__(self, evidence):
        self._kills = evidence.kills
        by_start = sorted(evidence.runs, key=lambda run: run.start)
        self._last_of = {(run.worker, run.pid): run for run in by_start}

    def repeats(self, job, runs):
        """A finding for each run that no planned failure asked for."""
        succeeded = False
        for run, again in pairwise(runs):
            succeeded = succeeded or run.value is not None
            if run.failed and not succeeded:
                continue
            if any(kill.at < again.start and self._explains(kill, job, run) for kill in self._kills):
                yield "explained"
                continue
            yield "unexplained"
            if any(kill.target == "broker" and self._was_recent(kill, run, again) for kill in self._kills):
                yield "unexplained, broker killed"

    def overlap(self, earlier, later):
        ends = [earlier.end] if earlier.end else [k.at for k in self._kills if _hits(k, earlier)]
        return later.start < min(ends, default=float("inf"))

    def _explains(self, kill, job, run):
        # A success with no result to store is written by the worker's parent, while the child goes on.
        in_hand = self._last_of[run.worker, run.pid] is run or (kill.target, job.task) == ("worker", "quiet")
        fresh = run.end is None or self._uptime(run.end, kill.at) < COMMIT_WITHIN
        return _hits(kill, run) and in_hand and fresh

    def _was_recent(self, kill, run, again):
        return run.start < kill.over + COMMIT_WITHIN and kill.at < min(
            again.start, (run.end or run.start) + COMMIT_WITHIN
        )

    def _uptime(self, start, end):
        outages = [(k.at, k.over + RECONNECT_WITHIN) for k in self._kills if k.target == "database"]
        return end - start - sum(max(0, min(end, back) - max(start, gone)) for gone, back in outages)


def _hits(kill, run):
    return kill.pid == {"child": run.pid, "worker": run.worker}.get(kill.target, 0) and run.start < kill.over
