import io
import json
import time
from types import SimpleNamespace

import pytest
from celery import current_app
from django.core.management import call_command

from celery_resilient.core import clock
from django_celery_resilient.ledger import connection, controls
from tests.commands import shop


@pytest.fixture(autouse=True)
def shop_is_current():
    previous = current_app._get_current_object()
    shop.app.set_current()
    yield
    previous.set_current()
    connection.shared.close()
    controls.reset()


@pytest.fixture
def ledger(db):
    """The ledger's own work happens in the test's transaction."""
    with connection.joined():
        yield


@pytest.fixture
def now():
    """A clock that stands still until a test adds to `now.time`."""
    hands = SimpleNamespace(time=float(int(time.time())))
    with clock.replaced(lambda: hands.time):
        yield hands


@pytest.fixture
def resilient(ledger):
    """Run the command. With --json its output is parsed."""

    def run(*arguments):
        printed = io.StringIO()
        call_command("resilient", *map(str, arguments), stdout=printed)
        return json.loads(printed.getvalue()) if "--json" in arguments else printed.getvalue()

    return run
