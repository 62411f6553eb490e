"""The admin's pages. They are on Django's default site; `register` puts them on another."""

from django.contrib import admin
from django.db.models import Model

from django_celery_resilient.admin.actions import ActionAdmin
from django_celery_resilient.admin.base import Pages
from django_celery_resilient.admin.batches import BatchAdmin
from django_celery_resilient.admin.gates import CircuitAdmin, PauseAdmin
from django_celery_resilient.admin.jobs import JobAdmin
from django_celery_resilient.admin.letters import DeadLetterAdmin
from django_celery_resilient.admin.overview import OverviewAdmin
from django_celery_resilient.admin.policies import RetryPolicyAdmin
from django_celery_resilient.models import Action, Circuit, DeadLetter, Job, Pause, ReplayBatch, RetryPolicy
from django_celery_resilient.models.fleet import Overview

__all__ = ["register"]

PAGES: dict[type[Model], type[Pages]] = {
    Overview: OverviewAdmin,
    Job: JobAdmin,
    DeadLetter: DeadLetterAdmin,
    RetryPolicy: RetryPolicyAdmin,
    Circuit: CircuitAdmin,
    Pause: PauseAdmin,
    ReplayBatch: BatchAdmin,
    Action: ActionAdmin,
}


def register(site: admin.AdminSite) -> None:
    """Put all the pages on a site. They link to each other, so they go together."""
    for model, pages in PAGES.items():
        if not site.is_registered(model):
            site.register(model, pages)


register(admin.site)
