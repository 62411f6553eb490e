"""Durable brokers that can say which messages they still have."""

import kombu
import redis

from tests.chaos import aof
from tests.support.servers import RabbitMQ, Redis

VISIBILITY_TIMEOUT = 10


class RedisBroker(Redis):
    """It is the result backend too."""

    def __init__(self):
        super().__init__(durable=True)

    def settings(self, contender):
        short = {"visibility_timeout": VISIBILITY_TIMEOUT} if contender == "stock" else {}
        return {"result_backend": self.url, "broker_transport_options": short}

    def holds_messages(self):
        with redis.Redis.from_url(self.url) as client:
            return bool(client.exists(aof.QUEUE, aof.UNACKED))

    def fates(self):
        [path] = self.directory.glob("appendonlydir/*.incr.aof")
        with path.open("rb") as log:
            return aof.fates(aof.commands(log))

    def _spawn(self, *command):
        super()._spawn(*command, "--auto-aof-rewrite-percentage", 0)  # A rewrite would erase the evidence.


class RabbitBroker(RabbitMQ):
    """With the results in Django's database."""

    def __init__(self):
        super().__init__(config=["collect_statistics_interval = 1000"])

    def settings(self, _contender):
        return {"result_backend": "django-db", "broker_transport_options": {"confirm_publish": True}}

    def holds_messages(self):
        return self.api("GET", "queues/%2F/celery").json().get("messages", 1) > 0

    def fates(self):
        with kombu.Connection(self.url) as connection:
            left = iter(lambda: connection.default_channel.basic_get("celery", no_ack=True), None)
            return {message.headers["id"]: "held" for message in left}


BROKERS = {"redis": RedisBroker, "rabbitmq": RabbitBroker}
