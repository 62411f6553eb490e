"""Job rows that fit their states, for tests that seed the ledger directly."""

from celery_resilient.core.identity import new_id
from celery_resilient.core.states import COLUMNS, STATE_COLUMNS
from django_celery_resilient import times


def state_columns(state):
    """The state, a usual value for each column that it requires, and None for the others."""
    usual = {"token": new_id(), "worker": "w1", "outcome": "dead"}
    usual |= {"due_at": times.now(3600), "waiting_for": "error", "gate": "pause:0"}
    return (
        dict.fromkeys(STATE_COLUMNS)
        | {name: usual[name] for name in COLUMNS[state].required}
        | {"state": state}
    )
