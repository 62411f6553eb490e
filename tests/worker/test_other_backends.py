"""Result backends that get no special care: one that sends messages, and one whose chords are polled."""

import pytest
from celery import chord

from tests.project.journal import read
from tests.worker import canvas_tasks as tasks
from tests.worker.outcomes import letter_of, replay, value_of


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


def test_a_polled_chord_survives_a_retry_and_is_a_letter_once_it_has_failed(start, tmp_path):
    def send(name, trouble):
        header = [tasks.add.s(1, name=f"{name} member", script=[trouble]), tasks.add.s(2, name="other")]
        return chord(header, tasks.add.s(name=name)).delay()

    start(f"file://{tmp_path}")
    retried, failed = send("retried", "outage"), send("failed", "bug")
    assert value_of(retried) == 3
    value_of(failed, "FAILURE")
    replay(letter_of(failed.parent[0]))
    assert (letter_of(failed).reason, read("failed")) == ("chord_broken", [])
