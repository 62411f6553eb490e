import pytest

from tests.flow import tasks


@pytest.fixture(autouse=True)
def _nothing_run():
    tasks.starts.clear()
    tasks.errors.clear()
