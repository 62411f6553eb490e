"""Send jobs through random kills, and print what became of them. Exits with 1 if a promise was broken."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import django

from tests.chaos import plan, workloads
from tests.chaos.brokers import BROKERS
from tests.support.servers import MissingProgram

CONTENDERS = ("resilient", "stock")
FINDINGS = {
    "succeeded": "Jobs that succeeded",
    "lost": "Lost",
    "stuck": "Stuck",
    "never due": "Never sent, behind one of the two above",
    "overlapping": "Overlapping attempts",
    "explained": "Extra runs tied to a kill of their process",
    "unexplained": "Other extra runs",
    "unexplained, broker killed": "... of which around a kill of the broker",
    "wrong": "Wrong or missing values",
}


def main():
    options = _parser().parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers are stopped too.
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    from tests.chaos.trial import Trial

    folder, outcomes = Path(tempfile.mkdtemp(prefix="chaos-")), {}
    for broker in options.broker or BROKERS:
        for contender in options.contender or CONTENDERS:
            print(f"Running {contender} on {broker} ...", file=sys.stderr)
            sizes = options.seed, options.jobs, options.kills, options.limit
            trial = Trial(contender, broker, *sizes, workload_names=options.workload or workloads.NAMES)
            outcomes[contender, broker] = trial.run(folder / f"{contender}-{broker}")
    print(f"Seed {options.seed}, {options.jobs:,} jobs\n")
    print(_table(outcomes, Counter(flow.shape for flow in plan.make_flows(options.seed, options.jobs))))
    faults = {
        broker: each.faults for (who, broker), each in outcomes.items() if who != "stock" and each.faults
    }
    if faults:
        sys.exit(f"\nBroken promises: {faults}\nThe record and the logs are in {folder}")
    if options.keep:
        print(f"\nThe record and the logs are in {folder}")
    else:
        shutil.rmtree(folder)


def _parser():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="chooses the jobs and the kills (default: 1)")
    parser.add_argument("--jobs", type=positive, default=10_000, help="default: 10000")
    parser.add_argument("--kills", type=positive, default=60, help="default: 60")
    parser.add_argument("--broker", type=str.lower, choices=BROKERS, action="append", help="default: all")
    parser.add_argument(
        "--workload", type=str.lower, choices=workloads.NAMES, action="append", help="default: all"
    )
    parser.add_argument(
        "--contender", type=str.lower, choices=CONTENDERS, action="append", help="default: both"
    )
    parser.add_argument("--limit", type=positive, default=1200, help="seconds for each run (default: 1200)")
    parser.add_argument("--keep", action="store_true", help="keep the record and the logs of a good run too")
    return parser


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def _table(outcomes, shapes):
    columns = [_column(outcome, shapes) for outcome in outcomes.values()]
    rows = [["", *(f"{contender}, {broker}" for contender, broker in outcomes)], ["---"] * (len(columns) + 1)]
    labels = max(columns, key=len)  # Stock Celery runs no workload.
    rows += [[label, *(str(column.get(label, "")) for column in columns)] for label in labels]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _column(outcome, shapes):
    found, targets = outcome.findings, dict.fromkeys(plan.TARGETS)
    return {
        f"Kills: {', '.join(targets)}": ", ".join(str(outcome.kills[target]) for target in targets),
        **{label: f"{len(found[name]):,}" for name, label in FINDINGS.items()},
        f"Chains finished right, of {shapes['chain']}": len(found["finished chain"]),
        f"Chords finished right, of {shapes['chord']}": len(found["finished chord"]),
        **{label: row.shown or f"{len(row.found):,}" for label, row in outcome.rows.items()},
        "`crashed` letters replayed": outcome.replayed,
        "Workers that exited by themselves": outcome.exits,
        "Seconds": round(outcome.seconds),
    }


if __name__ == "__main__":
    try:
        main()
    except (MissingProgram, TimeoutError) as error:
        sys.exit(str(error))
