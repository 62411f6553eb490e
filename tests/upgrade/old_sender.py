"""Runs on the release: each argument names a function below to call."""

import sys
from datetime import timedelta

import django
from django.core.management import call_command
from django.db import Error
from django.utils import timezone

from tests.project.app import app
from tests.project.journal import note

django.setup()

from django_celery_resilient.models import Job  # noqa: E402
from django_celery_resilient.operations import gates, jobs  # noqa: E402
from tests.upgrade import tasks  # noqa: E402


def migrate():
    call_command("migrate", verbosity=0)
    gates.pause(task_name="paused")


def for_the_worker():
    for task in (tasks.dies, tasks.flaky, tasks.sleeps, tasks.paused):
        task.delay()
    tasks.simple.delay("succeeded")
    tasks.simple.apply_async(("timer",), countdown=3600, priority=3)
    # These two take both of the worker's slots for good.
    tasks.hangs.delay()
    tasks.hangs_in_hook.delay()


def with_no_worker():
    tasks.simple.delay("unread")
    tasks.tracked.delay("unread tracked")
    tasks.simple.delay_on_commit("unread copy")
    tasks.routed.at(timezone.now() + timedelta(hours=1))
    cancelled = tasks.simple.at(timezone.now() + timedelta(hours=1), "cancelled")
    jobs.cancel(Job.objects.filter(task_id=cancelled.id))


def on_the_new_tables():
    tasks.simple.delay("late")
    tasks.simple.apply_async(("late timer",), countdown=1)
    try:
        tasks.simple.delay_on_commit("refused")
    except Error:
        note("refused")


if __name__ == "__main__":
    app.set_default()
    for name in sys.argv[1:]:
        globals()[name]()
