from celery import shared_task, signals
from kombu import Exchange, Queue
from kombu.common import Broadcast

from celery_resilient import Policy, ResilientTask
from tests.project.journal import note, read

NEWS, SHARED = Exchange("news", "topic"), Exchange("shared", "direct")
QUEUES = [
    Queue("all-news", NEWS, "#"),
    Queue("sport", NEWS, "sport.*"),
    Queue("left", SHARED, "both"),
    Queue("right", SHARED, "both"),
    Broadcast("everyone"),
]


@shared_task(base=ResilientTask, bind=True, policy=Policy("soon", delay=0.05))
def visit(self, name, blips=0, then=None):
    seen = {"task_id": self.request.id, "key": self.idempotency_key, "worker": self.request.hostname}
    note(name, queue=self.request.delivery_info["routing_key"], attempt=self.attempt, **seen)
    if self.attempt <= blips:
        raise ConnectionError
    if then == "bug" and len(read(name)) == blips + 1:
        raise KeyError
    if then == "retry":
        raise self.retry(args=[f"{name} again"], kwargs={}, countdown=0)
    if then == "send":
        self.apply_async([f"{name} child"], headers=self.request.headers)


@signals.celeryd_after_setup.connect
def _consume_more(instance, **_):
    if __name__ in instance.app.conf.include:
        for queue in QUEUES:
            instance.app.amqp.queues.select_add(queue)
