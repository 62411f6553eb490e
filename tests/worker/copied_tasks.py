from celery import shared_task

from celery_resilient import ResilientTask
from tests.project.journal import note


@shared_task(base=ResilientTask, rate_limit="30/m")
def rationed(name):
    note(name)


@shared_task(base=ResilientTask)
def noted(name):
    note(name)
