"""Publishing a job that its caller has just committed.

This only saves time: the job is safe in the ledger, and a worker publishes it if the caller does not.
So nothing here raises, or holds the caller for long.
"""

import logging
import threading
import time
from weakref import WeakKeyDictionary

from celery import Celery
from kombu import Producer
from kombu.pools import ProducerPool

from celery_resilient import publishing
from celery_resilient.core import clock
from celery_resilient.core.records import Outgoing
from celery_resilient.ledger import ledger
from celery_resilient.masking import mask_text

logger = logging.getLogger("celery_resilient")

_UNSEEN_FOR = 0.6
"""Workers look at the ledger twice a second, so they may be late for a job that is due within this."""
PATIENCE = 0.5
_HOLD_OFF = 5.0


class _Publish(threading.Thread):
    """In a thread, because no setting of Kombu's bounds the wait for a broker that has frozen."""

    def __init__(self, app: Celery, pool: ProducerPool, outgoing: Outgoing) -> None:
        super().__init__(name="resilient-publish", daemon=True)
        self._app, self._pool, self._outgoing = app, pool, outgoing
        self._began_at = time.monotonic()
        self._sent = False

    @property
    def bodes_ill(self) -> bool:
        return not self._sent and (self.is_alive() or time.monotonic() < self._began_at + _HOLD_OFF)

    def succeeds(self) -> bool:
        self.start()
        self.join(PATIENCE)
        if not self._sent:
            _last_failure[self._app] = self
        return self._sent

    def run(self) -> None:
        try:
            with self._pool.acquire(block=True) as producer:
                self._send(producer)
        except Exception as error:
            logger.warning(
                "The broker did not take a job, so a worker will send it: %s", mask_text(repr(error))
            )

    def _send(self, producer: Producer) -> None:
        try:
            producer.connection.ensure_connection(max_retries=0)
            publishing.send(self._app, producer, self._outgoing)
        except Exception:
            producer.connection.collect()  # The pool's next user must not get a dead connection.
            raise
        self._sent = True


_last_failure: WeakKeyDictionary[Celery, _Publish] = WeakKeyDictionary()


def post(app: Celery, outgoing: Outgoing, due_at: float) -> None:
    wait = due_at - clock.now()
    if wait > _UNSEEN_FOR or (app in _last_failure and _last_failure[app].bodes_ill):
        return
    try:
        if wait > 0:
            threading.Timer(wait + 0.001, _post_when_due, (app, app.producer_pool, outgoing, due_at)).start()
        else:
            _post_now(app, outgoing)
    except Exception as error:
        logger.warning("A job could not be published, so a worker will send it: %s", mask_text(repr(error)))


def _post_now(app: Celery, outgoing: Outgoing) -> None:
    with ledger().storage.joined():
        if ledger().outbox.take(outgoing.stamp) and not _Publish(app, app.producer_pool, outgoing).succeeds():
            ledger().timers.put_back([outgoing])


def _post_when_due(app: Celery, pool: ProducerPool, outgoing: Outgoing, due_at: float) -> None:
    """The row still waits, so a worker may publish it too. Only one of the two messages can claim it."""
    if clock.now() >= due_at:
        _Publish(app, pool, outgoing).succeeds()
