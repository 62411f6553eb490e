"""A broker and a result backend in memory, in place of those of every Celery app."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import Any, NamedTuple
from unittest import mock

from celery import Celery, current_app
from celery.app.amqp import AMQP
from celery.app.backends import by_url
from celery.app.control import Control
from celery.app.utils import Settings
from celery.backends.cache import CacheBackend
from celery.utils.functional import LRUCache, maybe_list
from kombu import Connection, pools

from celery_resilient.celery import transports
from celery_resilient.core import clock
from celery_resilient.execution import describe
from celery_resilient.ledger import ledger
from celery_resilient.sending import wakeups

_IN_THE_DATABASE = "django-db"


class Sent(NamedTuple):
    app: Celery
    raw: Any
    queue: str


class Broker:
    def __init__(self) -> None:
        self.messages: deque[Sent] = deque()
        self.revoked: set[str] = set()
        self._pools: dict[Celery, pools.ProducerPool] = {}
        self._backends: dict[Celery, Any] = {}

    @property
    def apps(self) -> dict[str, Celery]:
        """The apps that the test has used, by the names that the ledger knows them by."""
        return {describe.app_name(app): app for app in (current_app, *self._backends, *self._pools)}

    @contextmanager
    def installed(self) -> Iterator[None]:
        # On the classes, because an app keeps its pools and its backend once it has made them.
        replacements: tuple[tuple[object, str, object], ...] = (
            (Celery, "connection_for_write", lambda app, *_, **__: self._connection(app)),
            (Celery, "connection_for_read", lambda app, *_, **__: self._connection(app)),
            (Celery, "pool", property(lambda app: self._producers(app).connections)),
            (AMQP, "producer_pool", property(lambda amqp: self._producers(amqp.app))),
            (Celery, "backend", property(self._backend)),
            (Celery, "now", lambda app: datetime.fromtimestamp(clock.now(), app.timezone)),
            (Control, "revoke", lambda control, task_id, *_, **__: self._revoke(control.app, task_id)),
            (Control, "broadcast", lambda *_, **__: []),
            (Settings, "task_always_eager", False),
            (wakeups, "send", lambda app, *_: self._producers(app)),  # It only notes the app.
            (wakeups, "in_background", lambda app, publish: None),
        )
        with ExitStack() as patches:
            for owner, name, replacement in replacements:
                patches.enter_context(mock.patch.object(owner, name, replacement, create=True))
            yield

    def _connection(self, app: Celery) -> Connection:
        return transports.catching(lambda raw, queue: self.messages.append(Sent(app, raw, queue)))

    def _producers(self, app: Celery) -> pools.ProducerPool:
        if app not in self._pools:
            self._pools[app] = pools.ProducerPool(self._connection(app).Pool(), limit=None)
        return self._pools[app]

    def _backend(self, app: Celery) -> Any:
        if app not in self._backends:
            in_database = (app.backend_cls or app.conf.result_backend) == _IN_THE_DATABASE
            kind = by_url(_IN_THE_DATABASE, app.loader)[0] if in_database else _Results
            self._backends[app] = type(kind.__name__, (_NeverWaiting, kind), {})(app=app)
        return self._backends[app]

    def _revoke(self, app: Celery, task_ids: str | list[str]) -> None:
        self.revoked.update(maybe_list(task_ids))
        with ledger().storage.joined():
            ledger().revocations.revoke(describe.app_name(app), maybe_list(task_ids))


class _Results(CacheBackend):
    def __init__(self, app: Celery) -> None:
        super().__init__(app, url="memory://")
        self.client.cache = LRUCache()  # Celery's own is shared by the process, and forgets.


class _NeverWaiting:
    """Nothing runs while a test waits, so waiting for a result would never end."""

    supports_native_join = False

    def wait_for_pending(self: Any, result: Any, *args: Any, **kwargs: Any) -> Any:
        if not result.ready():
            raise AssertionError(f"Task {result.id} has not finished: call `resilient.drain()` first.")
        return super().wait_for_pending(result, *args, **kwargs)  # type: ignore[misc]
