import pytest

from tests.steps.conftest import start  # noqa: F401
from tests.workflows import tasks


@pytest.fixture(autouse=True)
def _fresh_record():
    tasks.ran.clear()
    tasks.broken.clear()
