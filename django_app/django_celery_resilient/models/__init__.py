from django_celery_resilient.models.audit import Action, PolicyChange
from django_celery_resilient.models.batch import ReplayBatch
from django_celery_resilient.models.dial import Dial
from django_celery_resilient.models.fleet import Tally, Worker
from django_celery_resilient.models.gates import Circuit, Pause
from django_celery_resilient.models.job import Attempt, ChordPart, Job, Step
from django_celery_resilient.models.letter import DeadLetter
from django_celery_resilient.models.notice import Notice
from django_celery_resilient.models.policy import RetryPolicy

__all__ = [
    "Action",
    "Attempt",
    "ChordPart",
    "Circuit",
    "DeadLetter",
    "Dial",
    "Job",
    "Notice",
    "Pause",
    "PolicyChange",
    "ReplayBatch",
    "RetryPolicy",
    "Step",
    "Tally",
    "Worker",
]
