from django_celery_resilient.models.alert import SentAlert
from django_celery_resilient.models.audit import Action, PolicyChange, Submission
from django_celery_resilient.models.batch import BatchLetter, ReplayBatch
from django_celery_resilient.models.chord import Chord, ChordPart
from django_celery_resilient.models.counter import Counter
from django_celery_resilient.models.fleet import MinuteStats, ServedQueue, Worker
from django_celery_resilient.models.gates import Circuit, Pause, PrunedSuccesses
from django_celery_resilient.models.job import Attempt, Job, PendingRevocation, Step
from django_celery_resilient.models.letter import DeadLetter
from django_celery_resilient.models.limiter import RateWindow
from django_celery_resilient.models.policy import RetryPolicy
from django_celery_resilient.models.progress import JobProgress
from django_celery_resilient.models.unique import Duplicates, UniqueKey
from django_celery_resilient.models.workflow import Fanout, PendingCheck, Signal

__all__ = [
    "Action",
    "Attempt",
    "BatchLetter",
    "Chord",
    "ChordPart",
    "Circuit",
    "Counter",
    "DeadLetter",
    "Duplicates",
    "Fanout",
    "Job",
    "JobProgress",
    "MinuteStats",
    "Pause",
    "PendingCheck",
    "PendingRevocation",
    "PolicyChange",
    "PrunedSuccesses",
    "RateWindow",
    "ReplayBatch",
    "RetryPolicy",
    "SentAlert",
    "ServedQueue",
    "Signal",
    "Step",
    "Submission",
    "UniqueKey",
    "Worker",
]
