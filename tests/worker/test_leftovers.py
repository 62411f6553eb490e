"""An attempt that has ended does nothing more, and async code works on its job's connection."""

import signal
import uuid

import pytest
from django.contrib.auth.models import Group

from tests.project.journal import read
from tests.support.stack import eventually, sqlite_in
from tests.worker import leftover_tasks as tasks
from tests.worker.conftest import _stacks
from tests.worker.faults import assert_no_fault_in, causes, job_of

open_class_stack = pytest.fixture(name="open_class_stack", scope="class")(_stacks)


@pytest.fixture
def name():
    return uuid.uuid4().hex


def start_workers(stack, *pools):
    """One for each pool, on a queue of the pool's name. One child runs every job of the prefork pool."""
    workers = [stack.start_worker("-Q", pool, pool=pool, concurrency=1, wait=False) for pool in pools]
    yield [stack.ready(worker) for worker in workers]
    assert_no_fault_in(*workers)


def ended(task, *args, pool="prefork", state="dead"):
    return job_of(task.apply_async(args, queue=pool), state, timeout=20)


def assert_two_timeouts_apart(job, name):
    assert (causes(job), [run.overlaps for run in read(name)]) == (["timeout"] * 2, [False] * 2)


def test_subprocesses_end_with_a_whole_worker_but_not_those_of_an_earlier_job(open_stack, name):
    stack, ways = open_stack(tasks), ["forked", "detached", "communicate"]
    workers = [stack.start_worker("-Q", way, concurrency=1, wait=False) for way in ways]
    ended(tasks.starts_helpers, f"{name}-earlier", pool="forked", state="succeeded")
    for way in ways:
        tasks.spawns_untimed.apply_async((name + way, way), queue=way)
    eventually(lambda: all(tasks.processes_of(name + way) for way in ways))

    workers[0].stop(signal.SIGKILL)  # Only its main process.
    workers[1].kill()  # Its whole process group.
    workers[2].stop(signal.SIGQUIT)  # A cold shutdown.

    def none_is_left():
        assert [way for way in ways if tasks.processes_of(name + way)] == []
        return True

    eventually(none_is_left, timeout=10)
    assert tasks.processes_of(f"{name}-earlier")


class Statements:
    """What holds on each database."""

    @pytest.mark.parametrize("pool", ["prefork", "threads"])
    def test_a_statement_is_cancelled_and_finally_can_use_the_database(self, name, pool):
        assert_two_timeouts_apart(ended(tasks.inserts, name, pool=pool), name)
        assert (tasks.statements_of(name), read(f"{name} went on")) == ([], [])
        assert [run.groups for run in read(f"{name} cleaned up")] == [0, 0]

    @pytest.mark.parametrize(
        "task", ["inserts_in_a_transaction", "inserts_from_async", "inserts_in_a_thread"]
    )
    def test_wherever_the_attempt_sent_it_from(self, name, task):
        assert_two_timeouts_apart(ended(getattr(tasks, task), name), name)
        assert (tasks.statements_of(name), Group.objects.filter(name__startswith=name).count()) == ([], 0)

    def test_a_later_step_can_compensate(self, name):
        ended(tasks.compensates, name, state="succeeded")
        assert Group.objects.get(name__startswith=name).name == f"{name} undone"
        assert tasks.statements_of(name) == []

    @pytest.mark.parametrize("pool", ["prefork", "threads"])
    def test_async_code_has_the_jobs_connection_and_session(self, name, pool):
        ended(tasks.on_which_connection, name, pool=pool, state="succeeded")
        assert [run.tenant for run in read(name)] == [name]


class ServerStatements(Statements):
    def test_celerys_soft_limit_cancels_it_too(self, name):
        assert_two_timeouts_apart(ended(tasks.inserts_under_a_soft_limit, name), name)
        assert tasks.statements_of(name) == []

    def test_on_gevent_too(self, name):
        assert_two_timeouts_apart(ended(tasks.inserts, name, pool="gevent"), name)
        assert tasks.statements_of(name) == []

    def test_on_gevent_an_awaited_atomic_step_shares_its_transaction_with_the_orm(self, name):
        ended(tasks.writes_in_an_awaited_atomic_step, name, pool="gevent", state="succeeded")
        assert Group.objects.get(name__startswith=name).name == f"{name} 2"

    def test_on_gevent_a_connection_serves_a_body_and_its_async_step(self, name):
        ended(tasks.writes_before_and_after_an_async_step, name, pool="gevent", state="succeeded")
        assert Group.objects.filter(name__startswith=name).count() == 2


class TestSQLite(Statements):
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def workers(cls, open_class_stack, tmp_path_factory):
        stack = open_class_stack(tasks, database=sqlite_in(tmp_path_factory.mktemp("sqlite")))
        yield from start_workers(stack, "prefork", "threads")


class TestMariaDB(ServerStatements):
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def workers(cls, open_class_stack, mariadb):
        stack = open_class_stack(tasks, database=mariadb.create_database())
        yield from start_workers(stack, "prefork", "threads", "gevent")


class TestPostgreSQL(ServerStatements):
    """Subprocesses and threads are tested here too, to share the workers."""

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def workers(cls, open_class_stack):
        yield from start_workers(open_class_stack(tasks), "prefork", "threads", "gevent")

    @pytest.mark.parametrize("way", ["communicate", "pipeline", "with", "system", "detached", "deaf"])
    def test_subprocesses_end_with_their_attempt_and_the_child_stays(self, name, way):
        assert_two_timeouts_apart(ended(tasks.spawns, name, way), name)
        assert (tasks.processes_of(name), len({run.pid for run in read(name)})) == ([], 1)

    @pytest.mark.parametrize("task", ["spawns_soft", "spawns_hard"])
    def test_under_celerys_limits_too(self, name, task):
        assert_two_timeouts_apart(ended(getattr(tasks, task), name, "communicate"), name)
        assert tasks.processes_of(name) == []

    def test_a_killed_childs_subprocesses_end_but_not_those_of_an_earlier_job(self, name):
        ended(tasks.starts_helpers, f"{name}-earlier", state="succeeded")
        job = job_of(tasks.spawns_untimed.apply_async((name, "killed"), queue="prefork"), "dead")
        assert (job.letter.reason, {run.overlaps for run in read(name)}) == ("crashed", {False})
        assert (tasks.processes_of(name), bool(tasks.processes_of(f"{name}-earlier"))) == ([], True)

    def test_a_timeout_leaves_an_earlier_jobs_subprocess_and_thread_alone(self, name):
        ended(tasks.starts_helpers, earlier := f"{name}-earlier", state="succeeded")
        assert_two_timeouts_apart(ended(tasks.spawns, name, "communicate"), name)
        assert tasks.processes_of(earlier)
        assert {run.pid for run in read(name)} == {read(earlier)[0].pid}

    def test_a_steps_timeout_ends_only_what_the_step_started(self, name):
        ended(tasks.keeps_a_helper_across_a_step, name, state="succeeded")
        assert [(run.helper_lives, run.left) for run in read(f"{name} after")] == [(True, 0)]

    def test_a_thread_that_runs_on_ends_with_its_child_and_the_letter_shows_it(self, name):
        job = ended(tasks.threads, name)
        attempts = [tick.attempt for tick in read(f"{name} tick")]
        assert (causes(job), job.crashes, attempts) == (["timeout"] * 2, 0, sorted(attempts))
        assert "in _tick" in job.letter.traceback

    def test_so_does_a_steps_thread_and_the_timeout_is_the_steps(self, name):
        ended(tasks.threads_in_a_step, name, state="succeeded")
        attempts = [tick.attempt for tick in read(f"{name} tick")]
        assert (len(read(name)), attempts) == (2, sorted(attempts))
