"""Messages on their way out: stamped with a job id, caught for the ledger, or sent on from it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any

from celery import Celery, signals
from celery.utils.functional import maybe_list
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import Connection, Producer, serialization

from celery_resilient.core.identity import HEADER, Stamp, derived_id, new_id
from celery_resilient.core.message import Message
from celery_resilient.core.records import Outgoing
from celery_resilient.ledger import ledger
from celery_resilient.outages import retry_until_available

tracked_names: set[str] = set()
"""The tracked tasks that this process has sent. Others' messages go out unstamped."""

_OF_ONE_DELIVERY = frozenset(
    (
        *(HEADER, "redelivered", "compression", "x-delivery-count", "x-death"),
        *(
            f"x-{which}-death-{what}"
            for which in ("first", "last")
            for what in ("exchange", "queue", "reason")
        ),
    )
)
_OF_ONE_PUBLISH = frozenset(
    (
        *("delivery_info", "delivery_tag", "body_encoding", "content_type", "content_encoding"),
        *("application_headers", "expiration", "user_id", "exchange", "routing_key", "declare"),
        *("serializer", "compression", "headers", "retry", "retry_policy", "timeout", "confirm_timeout"),
    )
)
_FITS_ANY_DATABASE = 100_000
_ESSENTIALS = ("task", "id", "group", "eta", "expires", "retries")


class Lineage:
    """Gives what a job publishes at its end the same job ids each time, so that a repeat doubles nothing."""

    def __init__(self, origin: object) -> None:
        self._origin = origin
        self._sent: Counter[object] = Counter()

    def next_stamp(self, task_name: str, chord: str | None) -> Stamp:
        self._sent[task_name, chord] += 1
        return Stamp(derived_id(self._origin, task_name, chord, self._sent[task_name, chord]))


lineage: ContextVar[Lineage | None] = ContextVar("lineage", default=None)
sent_ids: ContextVar[set[str] | None] = ContextVar("sent_ids", default=None)
"""Collects the task ids that a body publishes."""


@contextmanager
def descending_from(origin: object) -> Iterator[None]:
    """Derive the job ids of what the block publishes."""
    token = lineage.set(Lineage(origin))
    try:
        yield
    finally:
        lineage.reset(token)


@signals.before_task_publish.connect(weak=False)
def _stamp(sender: str, headers: dict[str, Any], body: Any, **_kwargs: Any) -> None:
    if (sent := sent_ids.get()) is not None and sender in tracked_names:
        sent.add(headers.get("id") or essentials(body).get("id", ""))
    if parent := lineage.get():
        # A chord that was not frozen has a new group id each time, and needs all its members again.
        chord = (essentials(body) | headers).get("group") if parts(body)[2].get("chord") else None
        headers[HEADER] = str(parent.next_stamp(sender, chord))
    elif sender in tracked_names:
        headers[HEADER] = str(Stamp(new_id()))
    else:
        headers.pop(HEADER, None)


def lasting_headers(headers: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in headers.items() if name not in _OF_ONE_DELIVERY}


def lasting_properties(properties: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in properties.items() if value is not None and name not in _OF_ONE_PUBLISH
    }


def share_a_stamp(own: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """Compare two sets of Celery's stamped headers, in which a value may be one stamp or a list."""
    return any(
        stamp in (maybe_list(stamps) or ())
        for name, stamps in wanted.items()
        for stamp in maybe_list(own.get(name)) or ()
    )


def fits_the_ledger(stored: bytes) -> bool:
    return len(stored) < _FITS_ANY_DATABASE or len(stored) <= retry_until_available(ledger().storage.capacity)


def moment_of(app: Celery, header: str | datetime | None) -> float | None:
    """An `eta` or `expires` as seconds since the epoch."""
    return float(maybe_make_aware(maybe_iso8601(header), app.timezone).timestamp()) if header else None


class Catcher:
    """Stands in for a producer, and keeps the messages that `apply_async` hands it."""

    serializer = None
    connection = Connection("memory://")
    """Celery asks it which errors are the broker's. It is never opened."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.stamps: list[Stamp | None] = []
        """The job that each message would have created."""

    def publish(self, body: Any, **options: Any) -> None:
        if "serializer" not in options or "correlation_id" not in options:
            return  # A task-sent event.
        content_type, encoding, payload = serialization.dumps(body, options["serializer"])
        queues = [queue.name for queue in options["declare"] or ()]
        self.stamps.append(Stamp.parse(options["headers"].get(HEADER)))
        self.messages.append(
            Message(
                headers=lasting_headers(options["headers"]) | essentials(body),
                properties=lasting_properties(options),
                body=payload.encode(encoding) if isinstance(payload, str) else payload,
                content_type=content_type,
                content_encoding=encoding,
                queue=queues[0] if queues else options["routing_key"],
                compression=options["compression"],
            )
        )


def essentials(payload: object) -> dict[str, Any]:
    """What the ledger reads from headers, for a message of protocol 1, which has it in its body."""
    if not isinstance(payload, Mapping):
        return {}
    return {name: payload[name] for name in _ESSENTIALS if name in payload}


def parts(payload: Any) -> tuple[Any, Any, Any]:
    """The arguments, keyword arguments and canvas in a decoded body of either protocol."""
    if isinstance(payload, Mapping):
        canvas = {name: payload.get(name) for name in ("callbacks", "errbacks", "chord")}
        return payload.get("args", ()), payload.get("kwargs", {}), canvas
    args, kwargs, canvas = payload
    return args, kwargs, canvas or {}


def catch(
    apply_async: Callable[..., Any], *, ignore_result: bool, **options: Any
) -> tuple[Any, list[Message]]:
    """Call an `apply_async` that touches no broker and no backend. Return its result and its messages."""
    catcher = Catcher()
    # A result that is not ignored would be subscribed to, on a backend that may be down.
    result = apply_async(producer=catcher, ignore_result=True, **options)
    result.ignored = ignore_result
    return result, [message.with_headers(ignore_result=ignore_result) for message in catcher.messages]


def send(app: Celery, producer: Producer, outgoing: Outgoing) -> None:
    """Publish a stored message straight to its own queue."""
    stamp, message = outgoing
    queues = app.amqp.queues
    producer.publish(
        message.body,
        exchange="",
        routing_key=message.queue,
        declare=[queues[message.queue]] if message.queue in queues or queues.create_missing else [],
        # A copy of a producer's own message must not pass for one that the ledger has never seen.
        headers=message.headers | {HEADER: str(stamp)} | ({} if stamp.generation else {"redelivered": True}),
        content_type=message.content_type or "application/data",
        content_encoding=message.content_encoding,
        compression=message.compression,
        **message.properties,
    )
