"""Tasks that only the next release's workers know."""

from celery import shared_task

from celery_resilient import ResilientTask
from tests.project.journal import note


@shared_task(base=ResilientTask, name="new.tracked", policy="new", key=lambda name: f"key {name}")
def tracked(name):
    note(name)
    return name


@shared_task(name="new.plain")
def plain(name):
    note(name)
    return name
