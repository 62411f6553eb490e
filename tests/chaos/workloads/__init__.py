"""Further jobs that go through the same kills. Each module of this package is one workload.

A workload declares its tasks when it is imported, and each body keeps the record with `record.running`:

    @shared_task(base=ResilientTask, name="chaos.example")
    def work(number):
        with running("example", f"job-{number}", tenant=number % 3) as run:
            run.value = number

    def sends(seed, jobs):
        return [partial(work.delay, number) for number in range(jobs)]

    def check(evidence):
        done = {run.job for run in evidence.runs if run.value is not None}
        yield Row("lost", [n for n in range(evidence.jobs) if f"job-{n}" not in done], is_fault=True)

`sends` are called in order from one thread, spread over the whole run. One that raises is called again, and
the jobs that it sends then have the same job ids. `check` gets a `check.WorkloadEvidence` once the ledger has
no unfinished job, and may query the ledger too. Letters whose reason is `crashed` are replayed meanwhile.

A workload may also have `backlogs()` and `check_backlogs(evidence)`. After the last kill, each of the calls
that `backlogs` returns is made on a ledger that has no unfinished job.
"""

import pkgutil
from importlib import import_module

NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__))
SHARE = 0.1
"""A workload's `jobs`, as a share of the run's."""


def load(name):
    return import_module(f"{__name__}.{name}")
