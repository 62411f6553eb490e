"""Getting the messages that a task's own `apply_async` builds, without letting it publish them."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from celery import Task
from celery.backends.rpc import RPCBackend
from celery.exceptions import Retry
from django.db import connections
from kombu import Connection, Producer, serialization

from celery_resilient.core import clock
from celery_resilient.core.identity import HEADER, JobRef, new_id
from celery_resilient.core.message import Message, lasting_headers, lasting_properties, moment_of

_ROUTING_OPTIONS = frozenset(("queue", "exchange", "routing_key"))
_CANVAS_OPTIONS = frozenset(("link", "link_error", "chain", "chord", "serializer"))


class Publish(NamedTuple):
    """A call of `Producer.publish` that has not been made."""

    body: Any
    options: dict[str, Any]

    def send(self, producer: Producer) -> None:
        producer.publish(self.body, **self.options)


class Intercepted(NamedTuple):
    job_id: str
    message: Message
    publish: Publish


class Interceptor:
    """Stands in for a producer, and keeps what Celery asks it to publish."""

    serializer = None
    connection = Connection("memory://")
    """Celery asks it which errors are the broker's."""

    def __init__(self) -> None:
        self.messages: list[Intercepted] = []
        self.events: list[Publish] = []

    @property
    def channel(self) -> Any:
        """The `rpc://` backend declares its reply queue here, to no effect. See `expect_reply`."""
        return self.connection.default_channel

    def publish(self, body: Any, **options: Any) -> None:
        if "serializer" not in options or "correlation_id" not in options:
            self.events.append(Publish(body, options))
            return
        content_type, encoding, payload = serialization.dumps(body, options["serializer"])
        exchange, routing_key = (
            getattr(options["exchange"], "name", options["exchange"]),
            options["routing_key"],
        )
        queues = [entity.name for entity in options["declare"] or () if hasattr(entity, "routing_key")]
        message = Message(
            headers=lasting_headers(options["headers"], body),
            properties=lasting_properties(options),
            body=payload.encode(encoding) if isinstance(payload, str) else payload,
            content_type=content_type,
            content_encoding=encoding,
            queue=(queues[0] if queues else "") if exchange else routing_key,
            compression=options["compression"],
            route=[exchange, routing_key] if exchange else None,
        )
        ref = JobRef.parse(options["headers"].get(HEADER))
        self.messages.append(Intercepted(ref.job_id if ref else new_id(), message, Publish(body, options)))


def intercept(
    task: Task, args: Any, kwargs: Any, options: dict[str, Any], apply_async: Callable[..., Any] | None = None
) -> tuple[Any, Interceptor]:
    """Call `apply_async`, by default the task's, so that it touches no broker and no backend."""
    send = apply_async or task.apply_async
    options, interceptor = dict(options), Interceptor()
    ignore_result = bool(options.pop("ignore_result", task.ignore_result))
    # Celery would route a wait through the broker's delay queues, if it has them.
    eta, countdown = options.pop("eta", None), options.pop("countdown", None)
    due_at = clock.now() + countdown if countdown else moment_of(task.app, eta)
    # A result that is not ignored would be subscribed to, on a backend that may be down.
    options |= {"producer": interceptor, "ignore_result": True}
    result = _without_deferring(lambda: send(args=args, kwargs=kwargs, **options), interceptor)
    headers: dict[str, Any] = {"ignore_result": ignore_result}
    if due_at is not None:
        headers["eta"] = (
            eta.isoformat() if isinstance(eta, datetime) else datetime.fromtimestamp(due_at, UTC).isoformat()
        )
    interceptor.messages = [
        each._replace(message=each.message.with_headers(**headers)) for each in interceptor.messages
    ]
    if result is None and interceptor.messages:
        result = task.AsyncResult(interceptor.messages[0].message.headers["id"])
    if result is not None:
        result.ignored = ignore_result
    return result, interceptor


def expect_reply(task: Task, message: Message, callers: Producer | None = None) -> None:
    """Declare the queue on which an `rpc://` backend will get the result, as a publish would have."""
    if isinstance(task.backend, RPCBackend) and not message.headers.get("ignore_result"):
        with task.app.producer_or_acquire(callers) as producer:
            task.backend.on_task_call(producer, message.headers["id"])


def retried_message(
    task: Task, sent: Message, retry: Retry, *, arguments: bool, options: dict[str, Any]
) -> Message:
    """The message for a `retry()` that gave new arguments or options.

    Celery builds it from a request that the body may have changed, so only what was asked for is taken.
    """
    signature = retry.sig.clone()
    serializer = serialization.registry.type_to_name.get(sent.content_type, task.serializer)
    wanted = signature.options | {"serializer": serializer, "compression": sent.compression}
    if "queue" in options:
        wanted |= {"exchange": None, "routing_key": None}
    elif "routing_key" in options and sent.route:
        wanted |= {"queue": None, "exchange": sent.route[0]}
    wanted |= options | {"countdown": None, "eta": None}
    wanted.pop("is_eager", None)
    [(_, rebuilt, _)] = intercept(task, signature.args, signature.kwargs, wanted)[1].messages
    if not options.keys() & _ROUTING_OPTIONS:
        rebuilt = rebuilt._replace(queue=sent.queue, route=sent.route)
    if not arguments:
        shown = {name: sent.headers.get(name) for name in ("argsrepr", "kwargsrepr") if name not in options}
        rebuilt = rebuilt.with_headers(**shown)
    return rebuilt if arguments or options.keys() & _CANVAS_OPTIONS else rebuilt._replace(body=sent.body)


def _without_deferring(apply_async: Callable[[], Any], interceptor: Interceptor) -> Any:
    """Call it and, if all it did was to leave the sending to `transaction.on_commit`, do that sending now."""
    hooks = [(each.run_on_commit, len(each.run_on_commit)) for each in connections.all(initialized_only=True)]
    result = apply_async()
    for registered, known in hooks if not interceptor.messages else ():
        deferred = registered[known:]
        del registered[known:]
        for _savepoints, send, _robust in deferred:
            send()
    return result
