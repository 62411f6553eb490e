"""The consumer's first look at each message: park it, bury it, or pass it on to Celery's strategy."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from celery.exceptions import InvalidTaskError

from celery_resilient import publishing
from celery_resilient.core.decision import Reason
from celery_resilient.execution import describe
from celery_resilient.worker import oversize
from celery_resilient.worker.delivery import Delivery
from celery_resilient.worker.desk import Desk, Handler
from celery_resilient.worker.events import received_fields
from celery_resilient.worker.lobby import Lobby
from celery_resilient.worker.request import ARRIVAL, request_class

if TYPE_CHECKING:
    from celery_resilient.worker.node import Node

logger = logging.getLogger("celery_resilient")


class Strategies(NamedTuple):
    """Celery's handler of one task's messages, built with each of three `Request` classes."""

    tracked: Handler
    oversize: Handler
    plain: Handler


class Reception:
    def __init__(self, node: "Node", consumer: Any) -> None:
        self._node, self._consumer = node, consumer
        self._desk = Desk(node, consumer)
        self._lobby = Lobby(self._desk)

    def install(self) -> None:
        wrappers: dict[str, Handler] = {
            "create_task_handler": self._create_task_handler,
            "update_strategies": self._update_strategies,
            "on_unknown_task": self._lobby.unknown,
            "on_invalid_task": self._lobby.invalid,
            "on_unknown_message": self._lobby.nameless,
            "on_decode_error": self._lobby.undecodable,
        }
        for name, wrapper in wrappers.items():
            setattr(self._consumer, name, partial(wrapper, getattr(self._consumer, name)))

    def _receive(self, task: Any, strategies: Strategies, raw: Any, *args: Any) -> Any:
        desk, payload = self._desk, raw.payload
        delivery = desk.read(raw, payload)
        headers = delivery.message.headers
        call = _checked(task, headers, payload)
        if desk.source.is_broadcast:
            raw.headers.update(describe.for_show(task, call).reprs)
            return strategies.plain(raw, *args)
        if desk.is_oversize(delivery):
            self._watch_oversize(task, raw, delivery, call)
            return strategies.oversize(raw, *args)
        if desk.is_early(delivery):
            return self._park(task, raw, delivery, describe.for_show(task, call))
        if delivery.ticket.stamp.replayed and not headers.get("retries"):
            # Flower shows nothing after a FAILURE until it has seen a retry.
            desk.send_event(task, "task-retried", uuid=headers["id"], exception="replayed")
        setattr(raw, ARRIVAL, (self._node, delivery))
        return strategies.tracked(raw, *args)

    def _park(self, task: Any, raw: Any, delivery: Delivery, shown: describe.Call) -> None:
        headers = delivery.message.headers
        if delivery.is_first:
            fields = received_fields(headers | shown.reprs)
            self._desk.send_event(task, "task-received", uuid=headers["id"], **fields)
        self._desk.park(raw, delivery, task, shown)

    def _watch_oversize(self, task: Any, raw: Any, delivery: Delivery, call: describe.Call) -> None:
        logger.error(
            "Task %s[%s] runs untracked: %s", task.name, delivery.message.headers["id"], oversize.WHY
        )
        shown = describe.for_show(task, call)

        def bury(error: BaseException) -> None:
            failure = describe.failure(error, describe.secrets_of(task, call))
            oversize.bury(delivery, delivery.job(task.app, task, shown), Reason.PERMANENT, failure)

        raw.headers.update(shown.reprs)
        setattr(raw, oversize.ON_FAILURE, partial(self._desk.write, delivery, bury))

    def _create_task_handler(self, celerys: Handler, *args: Any, **kwargs: Any) -> Any:
        self._desk.source.follow(self._consumer.task_consumer)
        return celerys(*args, **kwargs)

    def _update_strategies(self, celerys: Handler) -> None:
        celerys()
        strategies = self._consumer.strategies
        for name, plain in list(strategies.items()):
            if (task := self._node.tasks.get(name)) is None:
                strategies[name] = partial(self._lobby.plain, plain)
            else:
                tracked, unkept = (
                    self._strategy(task, request_class),
                    self._strategy(task, oversize.request_class),
                )
                strategies[name] = partial(self._receive, task, Strategies(tracked, unkept, plain))

    def _strategy(self, task: Any, extend: Callable[[Any], type]) -> Any:
        own, task.Request = task.Request, extend(task.Request)
        strategy = task.start_strategy(task.app, self._consumer)
        task.Request = own
        return strategy


def _checked(task: Any, headers: Mapping[str, Any], payload: Any) -> describe.Call:
    """The message's arguments. Celery's own strategy lets some malformed messages end the worker."""
    try:
        args, kwargs, canvas = publishing.parts(payload)
        if not (isinstance(args, list | tuple) and isinstance(kwargs, dict) and isinstance(canvas, dict)):
            raise TypeError("its body is not [args, kwargs, embed]")
        if not isinstance(headers["id"], str):
            raise TypeError("its id is not text")
        hard, soft = headers.get("timelimit") or (None, None)
        if not (isinstance(hard or 0, int | float) and isinstance(soft or 0, int | float)):
            raise TypeError("its time limits are not numbers")
        for name in ("eta", "expires"):
            publishing.moment_of(task.app, headers.get(name))
    except Exception as error:
        raise InvalidTaskError(f"the message is malformed: {type(error).__name__}: {error}") from error
    return describe.Call(args, kwargs, headers.get("argsrepr"), headers.get("kwargsrepr"))
