import pytest

from tests.steps import scripted


@pytest.fixture
def start(resilient):
    """Start a job whose body is the given function."""
    yield scripted.start
    scripted.bodies.clear()
