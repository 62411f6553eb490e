"""The checker, on records that are made up to contain each fault."""

import json

import pytest

from tests.chaos import plan
from tests.chaos.check import FAULTS, Evidence, Kill, Witness, WorkloadEvidence, check
from tests.chaos.plan import Flow, Job
from tests.chaos.record import Record, Run, perform
from tests.chaos.workloads import flow_control
from tests.project import config

JOB = Job("a", 7)
CHAIN = Flow("chain", (JOB, Job("b", 1, inputs=("a",))))
WORKER, CHILD, SIBLING = 10, 11, 12


def run(start, end, value=7, pid=CHILD, job="a"):
    return Run(job, pid, WORKER, start, end, value if end else None)


def kill(target, at, pid=None, lasts=0.001):
    return Kill(target, pid or {"child": CHILD, "worker": WORKER}.get(target), at, at + lasts)


def findings(runs, kills=(), job=JOB, flow=None, **more):
    return set(check(Evidence([flow or Flow("single", (job,))], runs, kills, **more)))


def test_planned_failures_and_then_a_success_are_no_fault():
    assert findings([run(1, 2, None), run(3, 4, None), run(5, 6)]) == {"succeeded"}


@pytest.mark.parametrize("runs", [[], [run(1, 2, None)], [run(1, None)]])
def test_a_job_that_never_succeeded_and_left_no_trace_is_lost(runs):
    assert findings(runs) == {"lost"}


def test_a_job_is_lost_even_if_the_ledger_says_that_it_succeeded():
    assert findings([], ledger={"a": "succeeded"}) == {"lost"}


def test_a_job_that_the_ledger_or_the_broker_still_holds_is_stuck():
    assert findings([], broker={"a"}) == {"stuck"}
    assert findings([run(1, 2)], ledger={"a": "running"}) == {"stuck"}


def test_a_link_is_lost_only_if_the_one_before_it_succeeded():
    assert findings([], flow=CHAIN) == {"lost", "never due"}
    assert findings([run(1, 2)], flow=CHAIN) == {"succeeded", "lost"}


@pytest.mark.parametrize(
    ("first", "kills"),
    [
        (run(1, None), [kill("child", 1.5)]),
        (run(1, None), [kill("worker", 1.5)]),
        (run(1, 2), [kill("child", 2.01)]),
        (run(1, 2), [kill("database", 1.9, lasts=7), kill("worker", 8)]),
    ],
)
def test_a_kill_of_its_process_before_the_commit_explains_a_second_run(first, kills):
    assert findings([first, run(20, 21, pid=SIBLING)], kills) == {"succeeded", "explained"}


@pytest.mark.parametrize(
    "kills",
    [
        [],
        [kill("child", 2.01, pid=99)],
        [kill("worker", 2.01, pid=99)],
        [kill("child", 0.5)],
        [kill("child", 8)],
        [kill("database", 1.5)],
        [kill("broker", 1.5)],
    ],
)
def test_a_job_is_doubled_if_no_kill_hit_that_process_at_that_time(kills):
    assert "unexplained" in findings([run(1, 2), run(20, 21, pid=SIBLING)], kills)


def test_a_kill_does_not_explain_a_run_that_had_started_before_it():
    assert "unexplained" in findings([run(1, 2), run(2.1, 3, pid=SIBLING)], [kill("child", 2.2)])


def test_one_kill_explains_one_run():
    runs = [run(1, None), run(3, 4, pid=SIBLING), run(5, 6, pid=SIBLING)]
    assert "unexplained" in findings(runs, [kill("child", 2)])


@pytest.mark.parametrize(
    ("target", "task", "finding"),
    [("child", "plain", "unexplained"), ("worker", "plain", "unexplained"),
     ("child", "quiet", "unexplained"), ("worker", "quiet", "explained")],
)  # fmt: skip
def test_once_a_child_has_moved_on_only_its_parents_batch_can_be_lost(target, task, finding):
    runs = [run(1, 2), run(2.1, None, job="other"), run(20, 21, pid=SIBLING)]
    assert findings(runs, [kill(target, 2.2)], JOB._replace(task=task)) == {"succeeded", finding}


def test_a_batch_that_was_long_due_explains_nothing():
    runs = [run(1, 2), run(2.1, None, job="other"), run(20, 21, pid=SIBLING)]
    assert "unexplained" in findings(runs, [kill("worker", 3.5)], JOB._replace(task="quiet"))


@pytest.mark.parametrize(("replays", "finding"), [({}, "unexplained"), ({"a": 1}, "explained")])
def test_a_job_that_allows_one_crash_may_run_again_only_as_a_replay(replays, finding):
    runs, job = [run(1, None), run(20, 21, pid=SIBLING)], JOB._replace(task="fragile")
    found = findings(runs, [kill("worker", 1.5)], job, ledger={"a": "succeeded"}, replays=replays)
    assert found == {"succeeded", finding}


@pytest.mark.parametrize(("first", "kills"), [(run(1, 3, None), []), (run(1, None), [kill("child", 3)])])
def test_a_run_that_starts_before_the_last_has_ended_overlaps_it(first, kills):
    assert "overlapping" in findings([first, run(2, 4, pid=SIBLING)], kills)


@pytest.mark.parametrize(
    ("computed", "stored", "finding"), [(38, 38, "finished chain"), (1, 38, "wrong"), (38, None, "wrong")]
)
def test_a_chain_must_compute_and_store_the_right_value(computed, stored, finding):
    runs = [run(1, 2), run(3, 4, computed, job="b")]
    assert findings(runs, flow=CHAIN, results={"b": stored}) == {"succeeded", finding}


def test_a_chords_value_depends_on_the_order_of_its_members():
    assert plan.value_of(1, [2, 3]) != plan.value_of(1, [3, 2])


def test_a_job_records_its_own_runs(tmp_path, monkeypatch):
    monkeypatch.setenv(config.VARIABLE, json.dumps({"folder": str(tmp_path)}))
    (tmp_path / "jobs").mkdir()
    job, record = JOB._replace(failures=1), Record(tmp_path / "jobs")
    with pytest.raises(ConnectionError):
        perform(job, [])
    record.refresh()
    assert findings(record.runs) == {"lost"}
    perform(job, [])
    record.refresh()
    assert not findings(record.runs) & set(FAULTS)
    perform(job, [])
    record.refresh()
    assert "unexplained" in findings(record.runs)


def flow_faults(slot_gap=0.1, period=4.3, extra_slots=0, extra_starts=0):
    """Judge backlogs whose slots stand empty for `slot_gap` after each job, and that start each `period`."""
    runs = []
    for first, began, tenants, slots, starts in ((10**9, 0, range(1, 7), 3, 24), (2 * 10**9, 99, [0], 2, 10)):
        spans = [("slots", turn * (2 + slot_gap), 2) for turn in range(4)] * (slots + extra_slots)
        spans += [("rates", turn * period, 0.01) for turn in range(4)] * (starts + extra_starts)
        for place, (kind, after, seconds) in enumerate(sorted(spans)):
            notes = {"kind": kind, "tenant": tenants[place % len(tenants)], "number": first + place}
            runs.append(Run("job", CHILD, WORKER, began + after, began + after + seconds, 1, notes=notes))
    runs.sort(key=lambda run: run.start)
    evidence = WorkloadEvidence(1, 0, runs, [], Witness(runs, []))
    rows = [*flow_control.check(evidence), *flow_control.check_backlogs(evidence)]
    return {row.label.removesuffix(" used by a backlog") for row in rows if row.is_fault and row.found}


@pytest.mark.parametrize(
    ("record", "faults"),
    [
        ({}, set()),
        ({"slot_gap": 0.3}, {"max_concurrency", "tenant_concurrency"}),
        ({"period": 4.5}, {"max_rate", "tenant_rate"}),
        ({"extra_slots": -1}, {"limits never reached", "max_concurrency", "tenant_concurrency"}),
        ({"extra_slots": 1}, {"limits exceeded"}),
        ({"extra_starts": 1}, {"limits exceeded"}),
        ({"period": 3.9}, {"limits exceeded"}),
    ],
)
def test_a_limit_must_be_kept_reached_and_nine_tenths_used(record, faults):
    assert flow_faults(**record) == faults


def test_a_seed_always_gives_the_same_jobs_and_kills():
    assert plan.make_flows(1, 500) == plan.make_flows(1, 500) != plan.make_flows(2, 500)
    assert plan.make_strikes(1, 9) == plan.make_strikes(1, 9) != plan.make_strikes(2, 9)
    assert sum(len(flow.jobs) for flow in plan.make_flows(1, 500)) == 500
