"""Celery tasks that are never lost."""

from celery_resilient import signals
from celery_resilient.celery import boot as _boot  # noqa: F401  (It connects to `worker_init`.)
from celery_resilient.celery import purging as _purging  # noqa: F401  (It extends `app.control.purge`.)
from celery_resilient.classify import Verdict, register_rule
from celery_resilient.errors import (
    Cancelled,
    GaveUp,
    PermanentError,
    StepError,
    StepFailed,
    TimedOut,
    TransientError,
)
from celery_resilient.policy import Breaker, Policy, PolicyError
from celery_resilient.steps import step
from celery_resilient.task import ResilientTask, TrackedTask
from celery_resilient.unique import Debounce, Unique

__all__ = [
    "Breaker",
    "Cancelled",
    "Debounce",
    "GaveUp",
    "PermanentError",
    "Policy",
    "PolicyError",
    "ResilientTask",
    "StepError",
    "StepFailed",
    "TimedOut",
    "TrackedTask",
    "TransientError",
    "Unique",
    "Verdict",
    "register_rule",
    "signals",
    "step",
]
