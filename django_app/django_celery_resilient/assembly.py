"""The ledger and the querysets' operations, put together from their parts."""

from celery_resilient.ledger import Ledger
from django_celery_resilient import maintenance
from django_celery_resilient.ledger import (
    cancelling,
    children,
    chords,
    controls,
    fleet,
    flow,
    gates,
    queue,
    revocations,
    signals,
    steps,
    storage,
    transitions,
    uniqueness,
    workflows,
)
from django_celery_resilient.models.querysets import Operations
from django_celery_resilient.operations import jobs, letters, signalling

LEDGER = Ledger(
    storage=storage,
    jobs=transitions,
    queue=queue,
    uniqueness=uniqueness,
    flow=flow,
    steps=steps,
    signals=signals,
    children=children,
    workflows=workflows,
    cancelling=cancelling,
    gates=gates,
    maintenance=maintenance,
    fleet=fleet,
    controls=controls,
    revocations=revocations,
    chords=chords,
)

OPERATIONS = Operations(
    replay=letters.replay, discard=letters.discard, signal=signalling.send, cancel=jobs.cancel
)
