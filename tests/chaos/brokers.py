"""The brokers of a chaos run. Each can say which messages it still has."""

import json

import kombu
import redis

from tests.support.servers import RabbitMQ, Redis

VISIBILITY_TIMEOUT = 10


class RedisBroker(Redis):
    """Redis that syncs every write. It is the result backend too."""

    forgets = False

    def __init__(self):
        super().__init__(durable=not self.forgets)

    def settings(self, contender):
        short = {"visibility_timeout": VISIBILITY_TIMEOUT} if contender == "stock" else {}
        return {"result_backend": self.url, "broker_transport_options": short}

    def holds_messages(self):
        with redis.Redis.from_url(self.url) as client:
            return bool(client.exists("celery", "unacked"))

    def task_ids(self):
        with redis.Redis.from_url(self.url) as client:
            queued = map(json.loads, client.lrange("celery", 0, -1))
            unacked = (json.loads(each)[0] for each in client.hvals("unacked"))
            return {message["headers"]["id"] for message in (*queued, *unacked)}


class ForgetfulRedisBroker(RedisBroker):
    """Redis that comes back from each kill with no messages and no results."""

    forgets = True


class RabbitBroker(RabbitMQ):
    """With the results in Django's database."""

    forgets = False

    def __init__(self):
        super().__init__(config=["collect_statistics_interval = 1000"])

    def settings(self, _contender):
        return {"result_backend": "django-db", "broker_transport_options": {"confirm_publish": True}}

    def holds_messages(self):
        return self.api("GET", "queues/%2F/celery").json().get("messages", 1) > 0

    def task_ids(self):
        with kombu.Connection(self.url) as connection:
            left = iter(lambda: connection.default_channel.basic_get("celery", no_ack=True), None)
            return {message.headers["id"] for message in left}


BROKERS = {"redis": RedisBroker, "forgetful-redis": ForgetfulRedisBroker, "rabbitmq": RabbitBroker}
