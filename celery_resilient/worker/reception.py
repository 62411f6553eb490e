"""The consumer's first look at each message: park it, bury it, or pass it on to Celery's strategy."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from celery.exceptions import InvalidTaskError, NotRegistered
from celery.worker import state
from kombu.exceptions import MessageStateError

from celery_resilient import clock, describe, publishing
from celery_resilient.decision import Cause, Reason
from celery_resilient.identity import HEADER, Stamp
from celery_resilient.ledger.records import Parcel
from celery_resilient.worker import delivery as deliveries
from celery_resilient.worker import strangers
from celery_resilient.worker.delivery import Delivery
from celery_resilient.worker.request import ARRIVAL, received_fields, request_class
from celery_resilient.worker.scribe import Parking

if TYPE_CHECKING:
    from celery_resilient.worker.node import Node

logger = logging.getLogger("celery_resilient")

Handler = Callable[..., Any]


class Reception:
    def __init__(self, node: "Node", consumer: Any) -> None:
        self._node, self._consumer = node, consumer

    def install(self) -> None:
        consumer = self._consumer
        consumer.update_strategies = partial(self._update_strategies, consumer.update_strategies)
        consumer.on_unknown_task = partial(self._unknown, consumer.on_unknown_task)
        consumer.on_invalid_task = partial(self._invalid, consumer.on_invalid_task)
        consumer.on_unknown_message = partial(self._unrecognised, consumer.on_unknown_message)
        consumer.on_decode_error = partial(self._undecodable, consumer.on_decode_error)

    def _update_strategies(self, update: Handler) -> None:
        update()
        consumer = self._consumer
        for name, plain in list(consumer.strategies.items()):
            if (task := self._node.tasks.get(name)) is None:
                consumer.strategies[name] = partial(self._receive_plain, plain)
                continue
            own, task.Request = task.Request, request_class(task.Request)
            consumer.strategies[name] = partial(
                self._receive, task, task.start_strategy(task.app, consumer), plain
            )
            task.Request = own

    def _receive(self, task: Any, tracked: Handler, plain: Handler, raw: Any, body: Any, *args: Any) -> Any:
        queue = deliveries.queue_of(raw, self._consumer.task_consumer)
        if deliveries.is_broadcast(queue):
            return plain(raw, body, *args)
        payload = raw.payload
        delivery = self._read(raw, queue, payload)
        call, due_at = _checked(task, delivery, payload)
        if due_at and due_at > clock.now() and delivery.message.headers["id"] not in state.revoked:
            return self._park(task, delivery, call, due_at, ack=args[0])
        if delivery.ticket.stamp.replayed and not delivery.message.headers.get("retries"):
            # Flower shows nothing after a FAILURE until it has seen a retry.
            self._send_event(task, "task-retried", uuid=delivery.message.headers["id"], exception="replayed")
        setattr(raw, ARRIVAL, (self._node, delivery))
        return tracked(raw, body, *args)

    def _receive_plain(self, plain: Handler, raw: Any, *args: Any) -> Any:
        stamp = Stamp.parse(raw.headers.pop(HEADER, None)) if HEADER in raw.headers else None
        if not (stamp and stamp.generation):
            return plain(raw, *args)
        # The ledger sent it: a replayed stranger, or a task that was tracked until the last deploy.
        raw.headers[HEADER] = str(stamp)
        return self._settle(raw, strangers.hand_over, partial(self._run_plain, raw))

    def _run_plain(self, raw: Any) -> None:
        del raw.headers[HEADER]
        raw.headers["expires"] = None
        self._consumer.task_consumer.on_message(raw)

    def _park(self, task: Any, delivery: Delivery, call: describe.Call, due_at: float, ack: Handler) -> None:
        shown = describe.Call(call.args, call.kwargs, *describe.masked(task, call))
        headers = delivery.message.headers | {"argsrepr": shown.argsrepr, "kwargsrepr": shown.kwargsrepr}
        logger.info("Task %s[%s] waits in the ledger until %s", task.name, headers["id"], headers["eta"])
        if delivery.is_first:
            self._send_event(task, "task-received", uuid=headers["id"], **received_fields(headers))

        def parcel() -> Parcel:
            job = delivery.job(task.app, task, shown)
            until = min(due_at, job.progress.expires_at or due_at)
            return Parcel(job, delivery.message, until, Cause.ETA, delivery.ticket.may_repeat)

        def acknowledge() -> None:
            ack(logger, self._consumer.connection_errors)
            self._node.courier.flush()

        self._node.scribe.park(Parking(parcel, acknowledge))

    def _unknown(self, celerys: Handler, body: Any, raw: Any, error: Exception) -> None:
        self._bury(raw, Reason.UNREGISTERED, NotRegistered(*error.args), partial(celerys, body, raw, error))

    def _invalid(self, celerys: Handler, body: Any, raw: Any, error: Exception) -> None:
        self._bury(raw, Reason.UNDECODABLE, error, partial(celerys, body, raw, error))

    def _unrecognised(self, celerys: Handler, body: Any, raw: Any) -> None:
        self._bury(
            raw,
            Reason.UNDECODABLE,
            InvalidTaskError("the message names no task"),
            partial(celerys, body, raw),
        )

    def _undecodable(self, celerys: Handler, raw: Any, error: Exception) -> None:
        self._bury(raw, Reason.UNDECODABLE, error, partial(celerys, raw, error))

    def _bury(self, raw: Any, reason: Reason, error: Exception, then: Handler) -> None:
        self._settle(raw, partial(strangers.bury, reason=reason, failure=describe.failure(error)), then)

    def _settle(self, raw: Any, write: Handler, then: Handler) -> None:
        """Write of a message that no tracked task will run, and only then let Celery have it."""
        node, consumer = self._node, self._consumer
        queue = deliveries.queue_of(raw, consumer.task_consumer)
        if deliveries.is_broadcast(queue):
            then()
            return
        delivery = self._read(raw, queue, raw._decoded_cache)
        job = delivery.job(node.app, node.tasks.get(str(delivery.message.headers.get("task"))))

        def settle() -> None:
            drop = partial(raw.ack_log_error, logger, consumer.connection_errors)
            node.courier.call(self._contained, then if write(delivery, job) else drop, drop)

        node.held[delivery.ticket.token] = settle
        node.scribe.call(None, settle)

    def _contained(self, handle: Handler, drop: Handler) -> None:
        try:
            handle()
        except Exception:
            logger.exception("Celery could not report a message that the ledger has recorded")
            with suppress(MessageStateError):
                drop()

    def _read(self, raw: Any, queue: Any, payload: object) -> Delivery:
        return deliveries.read(raw, payload, queue, self._node.next_token(), self._node.id)

    def _send_event(self, task: Any, kind: str, **fields: Any) -> None:
        events = self._consumer.event_dispatcher
        if events and events.enabled and task.send_events:
            events.send(kind, **fields)


def _checked(task: Any, delivery: Delivery, payload: Any) -> tuple[describe.Call, float | None]:
    """The arguments and the ETA. Celery's own strategy lets some malformed messages end the worker."""
    headers = delivery.message.headers
    try:
        if isinstance(payload, Mapping):
            args, kwargs, embed = payload.get("args", ()), payload.get("kwargs", {}), {}
        else:
            args, kwargs, embed = payload
        if not (
            isinstance(args, list | tuple)
            and isinstance(kwargs, Mapping)
            and isinstance(embed or {}, Mapping)
        ):
            raise TypeError("its body is not [args, kwargs, embed]")
        if not isinstance(headers["id"], str):
            raise TypeError("its id is not text")
        publishing.moment_of(task.app, headers.get("expires"))
        due_at = (
            None if delivery.ticket.stamp.generation else publishing.moment_of(task.app, headers.get("eta"))
        )
    except Exception as error:
        raise InvalidTaskError(f"the message is malformed: {error!r}") from error
    return describe.Call(args, kwargs, headers.get("argsrepr"), headers.get("kwargsrepr")), due_at
