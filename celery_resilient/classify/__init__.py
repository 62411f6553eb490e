"""Tell whether a later attempt can help, and say why. No I/O, no clock, no client library imported."""

from celery_resilient.classify.finding import Finding, Verdict
from celery_resilient.classify.names import class_name
from celery_resilient.classify.stages import classify, register_rule

__all__ = ["Finding", "Verdict", "class_name", "classify", "register_rule"]
