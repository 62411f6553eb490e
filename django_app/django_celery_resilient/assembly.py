"""The ledger, put together from its subjects."""

from celery_resilient.ledger import Ledger
from django_celery_resilient import timers
from django_celery_resilient.ledger import (
    chords,
    controls,
    fleet,
    gates,
    intake,
    jobs,
    outbox,
    revocations,
    steps,
    storage,
)

LEDGER = Ledger(
    storage=storage,
    intake=intake,
    jobs=jobs,
    steps=steps,
    gates=gates,
    timers=timers,
    fleet=fleet,
    controls=controls,
    revocations=revocations,
    chords=chords,
    outbox=outbox,
)
