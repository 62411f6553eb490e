"""Dramatiq on Redis. Run as a module, it sends jobs."""

import sys

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import CurrentMessage

from bench.jobs import marks
from tests.project import config

broker = RedisBroker(url=config.read()["celery"]["broker_url"])
broker.add_middleware(CurrentMessage())
dramatiq.set_broker(broker)


@dramatiq.actor
def succeed(number):
    marks.mark()


@dramatiq.actor(min_backoff=0, max_backoff=0)
def retry(number):
    marks.mark()
    if CurrentMessage.get_current_message().options.get("retries", 0) < 2:
        raise ConnectionError("refused")


@dramatiq.actor(max_retries=0)
def die(number):
    marks.mark()
    raise ValueError("no such order")


if __name__ == "__main__":
    for number in range(int(sys.argv[2])):
        broker.get_actor(sys.argv[1]).send(number)
