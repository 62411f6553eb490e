"""One chaos run, from starting the servers to the findings."""

import json
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from typing import NamedTuple

from django.conf import settings
from django.db import connections

from celery_resilient.core.states import UNFINISHED
from django_celery_resilient.models import DeadLetter, Job
from tests.chaos import plan, workloads
from tests.chaos.brokers import BROKERS
from tests.chaos.check import FAULTS, Evidence, Witness, WorkloadEvidence, check
from tests.chaos.killer import Killer
from tests.chaos.producer import Producer
from tests.chaos.record import Record
from tests.chaos.sends import sending
from tests.support.servers import Postgres
from tests.support.stack import Stack

_CALM = 2.0
_SILENCE = 4 * plan.LEASE
"""With nothing in the broker or the ledger for this long, a missing job will never come."""


class Outcome(NamedTuple):
    findings: dict
    rows: dict
    """The workloads' findings, by label."""
    kills: Counter
    runs: int
    replayed: int
    exits: int
    seconds: float

    @property
    def faults(self):
        faults = {name: self.findings[name] for name in FAULTS}
        faults |= {label: row.found for label, row in self.rows.items() if row.is_fault}
        return {name: found for name, found in faults.items() if found}


@dataclass
class Trial:
    contender: str
    broker: str
    seed: int
    jobs: int
    kills: int
    limit: float = 1200
    """Seconds for the whole run."""
    patience: float = 150
    """Seconds without a run after which what is left counts as stuck. Kombu scans Redis every 100."""
    workload_names: tuple = workloads.NAMES
    with_backlogs: bool = True
    """Whether to measure, after the kills, how well backlogs use their limits."""

    def run(self, folder):
        """Leave the record, the kills and the workers' logs in `folder`."""
        (folder / "jobs").mkdir(parents=True)
        self._began, self._replayed = time.monotonic(), 0
        self._flows, self._record = plan.make_flows(self.seed, self.jobs), Record(folder / "jobs")
        names = self.workload_names if self.contender == "resilient" else ()
        self._workloads = {name: workloads.load(name) for name in names}
        self._workload_jobs = max(1, round(self.jobs * workloads.SHARE))
        with ExitStack() as cleanup:
            self._broker = cleanup.enter_context(BROKERS[self.broker]())
            database = cleanup.enter_context(Postgres(durable=True))
            stack = cleanup.enter_context(self._stack(folder, database))
            self._killer = cleanup.enter_context(Killer(stack, self._broker, database))
            self._send_and_strike(Producer(cleanup.enter_context(self._sending(stack.app)), self._record))
            self._settle()
            for workload in self._with_backlogs():
                for send in workload.backlogs():
                    send()
                    self._settle()
            stack.kill_all()
            evidence = self._evidence(stack.app)
            rows = self._rows(evidence)
        kept = asdict(replace(evidence, flows=[], runs=[], broker=sorted(evidence.broker)))
        (folder / "evidence.json").write_text(json.dumps(kept, indent=1))
        kills, seconds = Counter(kill.target for kill in evidence.kills), time.monotonic() - self._began
        return Outcome(
            check(evidence), rows, kills, len(evidence.runs), self._replayed, self._killer.exits, seconds
        )

    def _with_backlogs(self):
        return [each for each in self._workloads.values() if self.with_backlogs and hasattr(each, "backlogs")]

    def _stack(self, folder, database):
        django = {"CELERY_RESILIENT_LEASE": plan.LEASE}
        if self.contender == "stock":
            django = {"INSTALLED_APPS": [app for app in settings.INSTALLED_APPS if "resilient" not in app]}
        return Stack(
            folder,
            broker=self._broker.url,
            database=database.create_database(),
            modules=[import_module(f"tests.chaos.{self.contender}"), *self._workloads.values()],
            celery=self._broker.settings(self.contender),
            django=django,
        )

    def _sending(self, app):
        calls = [list(each.sends(self.seed, self._workload_jobs)) for each in self._workloads.values()]
        forgets = self._broker.forgets
        return sending(app, self.contender, self._flows, calls, seed=self.seed, broker_forgets=forgets)

    def _send_and_strike(self, producer):
        producer.start()
        try:
            for strike in plan.make_strikes(self.seed, self.kills):
                self._send_up_to(producer, strike.position)
                self._killer.strike(strike)
            self._send_up_to(producer, 1)
        finally:
            producer.stop()
        self._killer.wait_for_servers()
        connections.close_all()

    def _send_up_to(self, producer, position):
        producer.allowed = position + 0.5 / max(self.kills, 1)  # It goes on sending through the kill.
        while producer.sent < position:
            if self._is_late():
                late = f"only {producer.sent:.0%} of the sends were made in {self.limit} s"
                raise TimeoutError(f"{late}\n{producer.last_error}")
            self._killer.supervise()
            time.sleep(0.005)

    def _settle(self):
        active_at = calm_since = time.monotonic()
        while not self._is_late():
            time.sleep(0.25)
            self._killer.supervise()
            self._record.refresh()
            now, unfinished = time.monotonic(), self._tend_ledger()
            complete = len(self._record.succeeded) == self.jobs
            active_at = max(active_at, self._record.changed_at)
            calm_since = now if unfinished or self._broker.holds_messages() else max(calm_since, active_at)
            # A spare copy of a finished job's message may stay with Redis for an hour.
            if complete and not unfinished and (now - calm_since > _CALM or now - active_at > _SILENCE):
                return
            if now - calm_since > _SILENCE or now - active_at > self.patience:
                return

    def _tend_ledger(self):
        """Replay the letters of crashed jobs, as an operator would. Say whether any job is unfinished."""
        if self.contender == "stock":
            return False
        self._replayed += DeadLetter.objects.filter(reason="crashed", job__state="dead").replay()
        crashed = DeadLetter.objects.filter(reason="crashed", job__state="dead")
        return Job.objects.filter(state__in=UNFINISHED).exists() or crashed.exists()

    def _is_late(self):
        return time.monotonic() > self._began + self.limit

    def _evidence(self, app):
        self._record.refresh()
        lasts = [flow.jobs[-1].name for flow in self._flows if flow.shape != "single"]
        results = {name: app.backend.get_task_meta(name)["result"] for name in lasts}
        results = {name: value for name, value in results.items() if isinstance(value, int)}
        rows = [] if self.contender == "stock" else Job.objects.values_list("task_id", "state", "replays")
        # If a job has two rows, the unfinished one counts.
        ledger = {name: state for name, state, _ in sorted(rows, key=lambda row: row[1] != "succeeded")}
        return Evidence(
            self._flows,
            self._record.runs,
            self._killer.kills,
            ledger,
            self._broker.task_ids(),
            None if self._broker.forgets else results,
            {name: replays for name, _, replays in rows if replays},
        )

    def _rows(self, evidence):
        witness, rows = Witness(evidence.runs, evidence.kills), {}
        for name, workload in self._workloads.items():
            own = WorkloadEvidence(
                self.seed, self._workload_jobs, witness.runs_of(name), evidence.kills, witness
            )
            found = [
                *workload.check(own),
                *(workload.check_backlogs(own) if workload in self._with_backlogs() else ()),
            ]
            rows |= {f"{name.capitalize()}: {row.label}": row for row in found}
        return rows
