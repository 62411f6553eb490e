"""redis-py, Kombu and py-amqp."""

from celery_resilient.classify.attributes import message_contains
from celery_resilient.classify.rules import (
    CONNECTION_FAILED,
    NEVER_CONNECTED,
    PERMANENT,
    TIMEOUT,
    TRANSIENT,
    Family,
    Match,
    Rule,
)


def _redis_timeout(error: BaseException) -> Match:
    return (
        TRANSIENT.with_subject("TimeoutError while connecting")
        if message_contains(error, "connecting")
        else TIMEOUT
    )


def _redis_reply(error: BaseException) -> Match:
    # In a pipeline, redis-py puts the command's number and text before the server's reply.
    reply = str(error).rpartition(" of pipeline caused error: ")[2]
    busy = reply.startswith(("BUSY ", "UNBLOCKED ", "NOREPLICAS ", "MASTERDOWN "))
    return TRANSIENT if busy else PERMANENT


_REDIS: dict[str, Rule] = {
    "ConnectionError": CONNECTION_FAILED,
    "TimeoutError": _redis_timeout,
    "ResponseError": _redis_reply,
    # The first two are ConnectionErrors.
    **dict.fromkeys(("AuthenticationError", "AuthorizationError", "DataError"), PERMANENT),
    # Most of these are ResponseErrors.
    **dict.fromkeys(
        (
            "BusyLoadingError",
            "ReadOnlyError",
            "TryAgainError",
            "AskError",
            "ClusterDownError",
            "OutOfMemoryError",
            "WatchError",
        ),
        TRANSIENT,
    ),
}
_KOMBU: dict[str, Rule] = {
    "OperationalError": NEVER_CONNECTED,
    "LimitExceeded": TRANSIENT,
    "SerializationError": PERMANENT,
}
_AMQP: dict[str, Rule] = {
    **dict.fromkeys(("RecoverableConnectionError", "RecoverableChannelError", "MessageNacked"), TRANSIENT),
    # ContentTooLarge is a recoverable error to py-amqp, but the same message would fail again.
    **dict.fromkeys(("AccessRefused", "NotAllowed", "PreconditionFailed", "ContentTooLarge"), PERMANENT),
}

FAMILIES = (
    Family("redis", ("redis",), _REDIS),
    Family("kombu", ("kombu",), _KOMBU),
    Family("amqp", ("amqp",), _AMQP),
)
