from tests.worker.conftest import open_shared_stack, open_stack, pytest_runtest_makereport

__all__ = ["open_shared_stack", "open_stack", "pytest_runtest_makereport"]
