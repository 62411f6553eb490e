"""The ledger, put together from its subjects."""

from celery_resilient.ledger import Ledger
from django_celery_resilient import maintenance
from django_celery_resilient.ledger import (
    chords,
    controls,
    fleet,
    flow,
    gates,
    queue,
    revocations,
    steps,
    storage,
    transitions,
    uniqueness,
)

LEDGER = Ledger(
    storage=storage,
    jobs=transitions,
    queue=queue,
    uniqueness=uniqueness,
    flow=flow,
    steps=steps,
    gates=gates,
    maintenance=maintenance,
    fleet=fleet,
    controls=controls,
    revocations=revocations,
    chords=chords,
)
