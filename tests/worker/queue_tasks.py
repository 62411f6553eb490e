"""Jobs for the tests of the ledger as the queue of record."""

from celery import shared_task, signals
from celery.exceptions import Reject
from django.contrib.auth.models import Group
from django.db import transaction
from kombu import Exchange, Queue
from kombu.common import Broadcast

from celery_resilient import Policy, ResilientTask, TrackedTask, step
from tests.project.journal import note
from tests.worker.fault_tasks import _hold

MEDIA, NEWS = Exchange("media", "direct"), Exchange("news", "topic")
QUEUES = [
    Queue("videos", MEDIA, "video.compress"),
    Queue("images", MEDIA, "image.resize"),
    Queue("sport", NEWS, "sport.*"),
    Broadcast("everyone"),
]


@shared_task(base=ResilientTask, bind=True)
def noted(self, name, value=None):
    return note(name, key=self.request.delivery_info["routing_key"], worker=self.request.hostname)


@shared_task(base=TrackedTask, name="tracked_note")
def tracked(name):
    note(name)


@shared_task(base=ResilientTask, rate_limit="5/s", policy=Policy("forgetful", keep_succeeded=0))
def rationed(name):
    note(name)


@shared_task(base=ResilientTask, bind=True)
def rerouted(self, name):
    if note(name, key=self.request.delivery_info["routing_key"], retries=self.request.retries) == 1:
        raise self.retry(routing_key="image.resize", countdown=0)


@shared_task(base=TrackedTask, bind=True, acks_late=True)
def requeued(self, name):
    note(name)
    if not self.request.delivery_info["redelivered"]:
        raise Reject("once more", requeue=True)


@shared_task(base=ResilientTask)
def in_a_long_transaction(name):
    with transaction.atomic():
        step.run("create", lambda: Group.objects.create(name=name).pk, atomic=True)
        _hold(name)
    raise ConnectionError


@signals.celeryd_after_setup.connect
def _consume_more(instance, **_):
    if __name__ in instance.app.conf.include and "celery" in instance.app.amqp.queues.consume_from:
        for queue in QUEUES:
            instance.app.amqp.queues.select_add(queue)
