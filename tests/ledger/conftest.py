"""The ledger's suite runs on its own connections and an injected clock, on whichever database is chosen."""

import pytest

from celery_resilient.core import clock
from django_celery_resilient.ledger import connection, controls
from tests.ledger.support import Clock


@pytest.fixture(autouse=True)
def time(transactional_db):
    controls.reset()
    connection.use_own_connections()  # As in a worker. The tests of other folders must not inherit it.
    with clock.replaced(source := Clock()):
        yield source
    connection.use_own_connections(False)
    connection.shared.close()
    connection.heartbeat.close()
    controls.reset()
