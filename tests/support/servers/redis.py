import itertools

import redis

from .base import HOST, Server
from .programs import find_program

DATABASES = 256


class Redis(Server):
    """Redis. It comes back empty from `stop()` or `kill()` unless it is `durable`."""

    not_ready = (redis.ConnectionError,)

    def __init__(self, *, durable=False):
        super().__init__()
        self.durable = durable
        self._numbers = itertools.cycle(range(1, DATABASES))

    @property
    def url(self):
        return self._url_of(0)

    def fresh_url(self):
        """Return the URL of an empty database. Pub/sub channels are shared between all of them."""
        url = self._url_of(next(self._numbers))
        with redis.Redis.from_url(url) as client:
            client.flushdb()
        return url

    def _url_of(self, number):
        return f"redis://{HOST}:{self.port}/{number}"

    def _launch(self):
        self._spawn(
            find_program("redis-server", "valkey-server", package="redis-server"),
            *("--bind", HOST),
            *("--port", self.port),
            *("--databases", DATABASES),
            *("--save", ""),
            *("--appendonly", "yes" if self.durable else "no"),
            *("--appendfsync", "always"),
        )

    def _ping(self):
        with redis.Redis.from_url(self.url) as client:
            client.dbsize()
