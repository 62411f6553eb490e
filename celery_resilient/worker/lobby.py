"""Where strangers arrive. The ledger hears of each one first, and then Celery does what it always did."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.exceptions import InvalidTaskError, NotRegistered

from celery_resilient.core.decision import Reason
from celery_resilient.core.identity import HEADER, Stamp
from celery_resilient.core.records import Job
from celery_resilient.execution import describe
from celery_resilient.worker import oversize, strangers
from celery_resilient.worker.delivery import Delivery
from celery_resilient.worker.desk import Desk, Handler

logger = logging.getLogger("celery_resilient")


class Lobby:
    """Each public method wraps one of the consumer's, which it gets as `celerys`."""

    def __init__(self, desk: Desk) -> None:
        self._desk = desk

    def plain(self, celerys: Handler, raw: Any, *args: Any) -> Any:
        stamp = Stamp.parse(raw.headers.get(HEADER))
        if not (stamp and stamp.generation):
            raw.headers.pop(HEADER, None)
            return celerys(raw, *args)
        # The ledger sent it: it was unregistered, or tracked until the last deploy.
        delivery = self._desk.read(raw, None)
        del raw.headers[HEADER]
        if stamp.replayed:
            raw.headers["expires"] = None
        return self._settle(raw, delivery, strangers.hand_over, partial(celerys, raw, *args))

    def unknown(self, celerys: Handler, body: Any, raw: Any, error: Exception) -> None:
        desk = self._desk
        delivery = desk.read(raw, raw._decoded_cache)
        if desk.is_early(delivery) and not (desk.source.is_broadcast or desk.is_oversize(delivery)):
            # A worker may know the task by then, and a letter that replays itself would run it too soon.
            desk.park(raw, delivery)
        else:
            self._bury(
                raw, Reason.UNREGISTERED, NotRegistered(*error.args), partial(celerys, body, raw, error)
            )

    def invalid(self, celerys: Handler, body: Any, raw: Any, error: Exception) -> None:
        self._bury(raw, Reason.UNDECODABLE, error, partial(celerys, body, raw, error))

    def nameless(self, celerys: Handler, body: Any, raw: Any) -> None:
        error = InvalidTaskError("the message names no task")
        self._bury(raw, Reason.UNDECODABLE, error, partial(celerys, body, raw))

    def undecodable(self, celerys: Handler, raw: Any, error: Exception) -> None:
        self._bury(raw, Reason.UNDECODABLE, error, partial(celerys, raw, error))

    def _bury(self, raw: Any, reason: Reason, error: Exception, celerys: Handler) -> None:
        if self._desk.source.is_broadcast:
            self._contained(raw, celerys)
            return
        delivery = self._desk.read(raw, raw._decoded_cache)
        bury = oversize.bury if self._desk.is_oversize(delivery) else strangers.bury
        self._settle(raw, delivery, partial(bury, reason=reason, failure=describe.failure(error)), celerys)

    def _settle(
        self, raw: Any, delivery: Delivery, write: Callable[[Delivery, Job], bool], celerys: Handler
    ) -> None:
        node = self._desk.node

        def settle() -> None:
            task = node.tasks.get(str(delivery.message.headers.get("task")))
            if write(delivery, delivery.job(node.app, task)):
                node.courier.call(self._contained, raw, celerys)
            else:
                node.courier.call(self._desk.ack, raw)  # A duplicate.

        self._desk.write(delivery, settle)

    def _contained(self, raw: Any, celerys: Handler) -> None:
        try:
            celerys()
        except Exception as error:
            logger.error("Celery could not handle a message:\n%s", describe.failure(error).traceback)
            self._desk.ack(raw)
