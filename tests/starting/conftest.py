import pytest
from celery import Celery, current_app

from tests.starting import tasks


@pytest.fixture(autouse=True)
def _no_calls_yet():
    tasks.calls.clear()
    tasks.script.clear()


@pytest.fixture
def routed():
    """The `steady` task of an app that routes it to the queue "orders"."""
    app = Celery("routed", set_as_current=False, task_routes={tasks.steady.name: {"queue": "orders"}})
    return app.tasks[tasks.steady.name]


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setitem(current_app.conf, "task_always_eager", True)
