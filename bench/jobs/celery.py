"""Stock Celery with `acks_late`, as its users harden it."""

import time

from celery import Task, shared_task
from django_celery_results.models import TaskResult

from bench.jobs import marks


class Recording(Task):
    def on_failure(self, exc, task_id, args, kwargs, einfo):
        TaskResult.objects.create(
            task_id=task_id,
            task_name=self.name,
            task_args=repr(args),
            result=repr(exc),
            traceback=einfo.traceback,
        )


@shared_task(acks_late=True)
def succeed(number, padding=""):
    marks.mark()


@shared_task(acks_late=True, bind=True, autoretry_for=(ConnectionError,), default_retry_delay=0)
def retry(self, number):
    marks.mark()
    if self.request.retries < 2:
        raise ConnectionError("refused")


@shared_task(acks_late=True, base=Recording)
def die(number):
    marks.mark()
    raise ValueError("no such order")


@shared_task(acks_late=True, autoretry_for=(ConnectionError,), retry_backoff=1, max_retries=9)
def call_vendor(tenant):
    marks.call_vendor(tenant)


@shared_task(acks_late=True)
def wait_on_network(number):
    time.sleep(0.1)
    marks.mark()


@shared_task(acks_late=True)
def punctual(due):
    marks.mark(time.time() - due)
