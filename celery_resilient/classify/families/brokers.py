"""redis-py, Kombu and py-amqp."""

from celery_resilient.classify.reading import says
from celery_resilient.classify.rules import (
    CONNECTION_FAILED,
    NEVER_CONNECTED,
    PERMANENT,
    TIMEOUT,
    TRANSIENT,
    Family,
    Rule,
    Ruling,
)


def _redis_timeout(error: BaseException) -> Ruling:
    return TRANSIENT.about("TimeoutError while connecting") if says(error, "connecting") else TIMEOUT


def _redis_reply(error: BaseException) -> Ruling:
    busy = str(error).startswith(("BUSY ", "UNBLOCKED ", "NOREPLICAS ", "MASTERDOWN "))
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
    # ContentTooLarge is filed as recoverable, though the message will never shrink.
    **dict.fromkeys(("AccessRefused", "NotAllowed", "PreconditionFailed", "ContentTooLarge"), PERMANENT),
}

FAMILIES = (
    Family("redis", ("redis",), _REDIS),
    Family("kombu", ("kombu",), _KOMBU),
    Family("amqp", ("amqp",), _AMQP),
)
