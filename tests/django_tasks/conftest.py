from tests.worker.conftest import open_stack  # noqa: F401
