"""How a partition that a person names is stored: as typed, or as a digest if it was made from a secret."""

from celery_resilient.core.states import State
from celery_resilient.core.text import hidden
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import Job
from django_celery_resilient.queries import index_prefixes


def stored_forms(typed: str) -> list[str]:
    """The labels under which jobs have the partition. Nearly always there is one, which an index can follow.

    There are two if only some tasks make it from a secret, or if version 0.1 stored it in the clear.
    """
    if not has_jobs(hidden(typed)):
        return [typed]
    return [typed, hidden(typed)] if has_jobs(typed) else [hidden(typed)]


def has_jobs(label: str) -> bool:
    """Whether any job's partition has exactly this label."""
    jobs = Job.objects.using(write_alias())
    # The index on the partition starts with the state and the policy, so the query names all of them.
    policies = {policy for _, policy in index_prefixes.find(jobs, ("state", "policy"))}
    return jobs.filter(state__in=list(State), policy__in=policies, partition=label).exists()
