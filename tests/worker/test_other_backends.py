"""Result backends that get no special care: one that sends messages, and one whose chords are polled."""

import pytest
from celery import chord

from tests.project.journal import note, read
from tests.worker import canvas_tasks as tasks
from tests.worker.outcomes import job_in, letter_of, replay, value_of


@pytest.fixture
def start(open_stack):
    return lambda backend: open_stack(tasks, backend=backend).start_worker()


def test_the_rpc_backend_gets_a_chains_result_and_a_dead_jobs_error(start):
    start("rpc://")
    assert (tasks.add.s(1, name="a", script=["outage"]) | tasks.add.s(2, name="b")).delay().get(
        timeout=30
    ) == 3
    with pytest.raises(KeyError):
        tasks.add.delay(name="dies", script=["bug"]).get(timeout=30)


def test_a_polled_chord_survives_a_retry_and_a_replay(start, tmp_path):
    def send(name, trouble):
        header = [tasks.add.s(1, name=f"{name} member", script=[trouble]), tasks.add.s(2, name="other")]
        return chord(header, tasks.add.s(name=name)).delay()

    start(f"file://{tmp_path}")
    retried, failed = send("retried", "outage"), send("failed", "bug")
    assert value_of(retried) == 3
    value_of(failed, "FAILURE")
    replay(letter_of(failed.parent[0]))
    assert (value_of(failed), len(read("retried")), len(read("failed"))) == (3, 1, 1)


def test_a_polled_chord_gets_back_the_results_that_the_backend_lost(start, tmp_path):
    start(f"file://{tmp_path}")
    header = [tasks.add.s(1, name="quick"), tasks.add.s(2, name="slow", script=["wait"])]
    result = chord(header, tasks.add.s(name="body")).delay()
    job_in("succeeded", task_id=result.parent[0].id)
    result.parent[0].forget()
    note("slow may go on")
    assert (value_of(result), len(read("body"))) == (3, 1)
