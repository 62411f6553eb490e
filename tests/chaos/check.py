"""Judging a run: by what the jobs recorded, and by what was killed when."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from typing import NamedTuple

from tests.chaos.plan import right_values
from tests.chaos.record import FLOWS

COMMIT_WITHIN = 2.0
"""Seconds after a body's end in which a kill can explain a second run. The database's downtime is added."""
BATCH_WITHIN = 1.0
"""The same, for a success that is written in a batch while its process goes on to other jobs."""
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
    broker: set = field(default_factory=set)
    """The jobs of which the broker still has a message."""
    results: dict | None = field(default_factory=dict)
    """What the result backend has for the last job of each chain and chord. None if it forgets."""
    replays: dict = field(default_factory=dict)
    """How often each job's `crashed` letter was replayed."""


class WorkloadEvidence(NamedTuple):
    seed: int
    jobs: int
    runs: list
    """The workload's own, in order of their starts."""
    kills: list
    witness: "Witness"


class Row(NamedTuple):
    """One line of a workload's findings."""

    label: str
    found: list
    is_fault: bool = False
    shown: str = ""
    """What the table shows, if not the number found."""


def check(evidence):
    """Return the names of the jobs under each finding. Those in `FAULTS` break the promise."""
    findings, runs_of, values = defaultdict(list), defaultdict(list), right_values(evidence.flows)
    witness = Witness(evidence.runs, evidence.kills)
    for run in witness.runs_of(FLOWS):
        runs_of[run.job].append(run)
    done = {name for name, runs in runs_of.items() if any(run.value is not None for run in runs)}
    for flow in evidence.flows:
        for job in flow.jobs:
            runs = runs_of[job.name]
            found = [_fate(job, done, evidence), *_repeats(job, runs, witness, evidence)]
            found += ["overlapping" for pair in combinations(runs, 2) if witness.overlap(*pair)]
            seen = {run.value for run in runs if run.value is not None}
            if job is flow.jobs[-1] and flow.shape != "single" and found[0] == "succeeded":
                seen |= set() if evidence.results is None else {evidence.results.get(job.name)}
                found += [f"finished {flow.shape}"] if seen == {values[job.name]} else []
            found += ["wrong"] if seen - {values[job.name]} else []
            for finding in found:
                findings[finding].append(job.name)
    return findings


def _fate(job, done, evidence):
    if evidence.ledger.get(job.name) not in (None, "succeeded"):
        return "stuck"
    if job.name in done:
        return "succeeded"
    if not done.issuperset(job.inputs):
        return "never due"  # The fault is counted at the job that it waits for.
    return "stuck" if job.name in evidence.broker else "lost"


def _repeats(job, runs, witness, evidence):
    """A job that allows one crash may run again only as a replay, however late its start was written."""
    is_limited = job.task == "fragile" and job.name in evidence.ledger
    allowed = evidence.replays.get(job.name, 0) if is_limited else len(runs)
    for finding in witness.repeats(runs, batched=job.task == "quiet"):
        allowed -= finding == "explained"
        yield "unexplained" if finding == "explained" and allowed < 0 else finding


class Witness:
    """Ties runs to kills."""

    def __init__(self, runs, kills):
        self._runs, self._kills = sorted(runs, key=lambda run: run.start), kills
        self._last_of = {(run.worker, run.pid): run for run in self._runs}

    def runs_of(self, workload):
        return [run for run in self._runs if run.workload == workload]

    def repeats(self, runs, *, batched=False):
        """Say "explained" or "unexplained" for each of one job's runs that no planned failure asked for.

        The success of a job that stores no result is `batched`: the worker's parent writes it a moment later.
        """
        succeeded = False
        for run, again in pairwise(runs):
            succeeded = succeeded or run.value is not None
            if run.failed and not succeeded:
                continue
            if any(kill.at < again.start and self._explains(kill, run, batched) for kill in self._kills):
                yield "explained"
                continue
            yield "unexplained"
            if any(kill.target == "broker" and self._was_recent(kill, run, again) for kill in self._kills):
                yield "unexplained, broker killed"

    def end_of(self, run):
        """When the run ended or its process was killed."""
        return run.end or min((kill.at for kill in self._kills if _hits(kill, run)), default=float("inf"))

    def overlap(self, earlier, later):
        return later.start < self.end_of(earlier)

    def _explains(self, kill, run, batched):
        if not _hits(kill, run):
            return False
        since = 0 if run.end is None else self._uptime(run.end, kill.at)
        if self._last_of[run.worker, run.pid] is run:
            return since < COMMIT_WITHIN
        return batched and kill.target == "worker" and since < BATCH_WITHIN

    def _was_recent(self, kill, run, again):
        return run.start < kill.over + COMMIT_WITHIN and kill.at < min(
            again.start, (run.end or run.start) + COMMIT_WITHIN
        )

    def _uptime(self, start, end):
        outages = [(k.at, k.over + RECONNECT_WITHIN) for k in self._kills if k.target == "database"]
        return end - start - sum(max(0, min(end, back) - max(start, gone)) for gone, back in outages)


def _hits(kill, run):
    return kill.pid == {"child": run.pid, "worker": run.worker}.get(kill.target, 0) and run.start < kill.over
