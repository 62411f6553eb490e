from contextlib import ExitStack

import pytest

from tests.support.stack import Stack


def _stacks(request, tmp_path_factory, django_db_blocker):
    """Yield a function that opens a `Stack`, on Redis and PostgreSQL unless it is told otherwise."""
    with ExitStack() as cleanup:

        def open_stack(*modules, broker=None, database=None, **options):
            broker = broker or request.getfixturevalue("redis").fresh_url()
            database = database or request.getfixturevalue("postgres").create_database()
            stack = Stack(
                tmp_path_factory.mktemp("stack"), broker=broker, database=database, modules=modules, **options
            )
            cleanup.enter_context(django_db_blocker.unblock())
            _open.append(cleanup.enter_context(stack))
            cleanup.callback(_open.remove, stack)
            return stack

        yield open_stack


_open = []

open_stack = pytest.fixture(name="open_stack")(_stacks)
open_shared_stack = pytest.fixture(name="open_shared_stack", scope="module")(_stacks)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections += [("process logs", stack.logs()) for stack in _open]
    return report
