"""The jobs that a delay would cost their run, because their message expires or their deadline passes."""

from contextlib import suppress
from datetime import datetime, timedelta

from django.db.models import Q

from celery_resilient.policy import PolicyError, declared
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import RetryPolicy


def ending_by(moment: datetime | None) -> Q:
    """The jobs that cannot run at that moment or later. None stands for a delay with no end."""
    condition = Q(expires_at__lte=moment) if moment else Q(expires_at__isnull=False)
    for policy, seconds in _deadlines().items():
        if moment:
            condition |= Q(policy=policy, started_at__lte=moment - timedelta(seconds=seconds))
        else:
            condition |= Q(policy=policy, started_at__isnull=False)
    return condition


def _deadlines() -> dict[str, float]:
    policies = dict(declared())
    for row in RetryPolicy.objects.using(write_alias()):
        policies[row.name] = row.code_policy()
        with suppress(PolicyError):  # The workers ignore an override that does not fit the code.
            policies[row.name] = row.applied_to(policies[row.name])
    return {name: policy.deadline for name, policy in policies.items() if policy.deadline}
