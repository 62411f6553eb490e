"""Without USE_TZ the database has local times, of which one hour comes twice in autumn."""

from datetime import UTC, datetime

import pytest
from django.db import connection

from celery_resilient.core.states import State
from celery_resilient.policy import DEFAULTS
from django_celery_resilient import maintenance, times
from django_celery_resilient.ledger import connection as ledger_connection
from django_celery_resilient.ledger import queue
from tests.commands import shop

CHANGE = datetime(2030, 11, 3, 6, tzinfo=UTC).timestamp()  # 02:00 becomes 01:00 in New York.


@pytest.fixture
def local_times(settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "America/New_York"


@pytest.mark.parametrize(
    ("zone", "change"),
    [
        ("America/New_York", CHANGE),
        ("Australia/Lord_Howe", datetime(2030, 4, 6, 15, tzinfo=UTC).timestamp()),  # By half an hour.
        ("America/New_York", datetime(2030, 3, 10, 7, tzinfo=UTC).timestamp()),  # Forward.
    ],
)
def test_stored_times_keep_their_order_and_are_read_back(local_times, settings, zone, change):
    settings.TIME_ZONE = zone
    instants = [change + offset + part for offset in range(-7200, 7200, 300) for part in (-0.25, 0, 0.25)]
    stored = [times.moment(each).replace(fold=0) for each in instants]  # No database keeps the fold.
    assert stored == sorted(set(stored))
    assert [times.epoch(each) for each in stored] == instants


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("due_at", [CHANGE - 1, CHANGE + 600])
def test_a_job_is_claimed_on_time_as_the_clocks_go_back(transactional_db, local_times, now, due_at, own):
    def claim_at(moment):
        now.time = moment
        [(lane, found_due_at)] = maintenance.agenda().lanes.items()
        assert (lane.state, found_due_at) == (State.WAITING, due_at)
        return len(queue.claim(lane, "w", 1, 0, DEFAULTS)[0])

    connection.ensure_timezone()
    shop.job(due_at=times.moment(due_at))
    ledger_connection.use_own_connections(own)
    try:
        assert [claim_at(moment) for moment in (CHANGE - 2000, due_at - 2, due_at + 2)] == [0, 0, 1]
    finally:
        ledger_connection.use_own_connections(False)
