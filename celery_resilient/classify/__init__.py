"""Decide whether an error is worth a retry, and say why.

This package does no I/O, reads no clock and imports no client library.
"""

from celery_resilient.classify.class_names import class_name
from celery_resilient.classify.finding import Finding, Verdict
from celery_resilient.classify.stages import classify, register_rule

__all__ = ["Finding", "Verdict", "class_name", "classify", "register_rule"]
