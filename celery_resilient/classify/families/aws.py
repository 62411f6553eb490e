"""botocore, and so boto3."""

from celery_resilient.classify.reading import read
from celery_resilient.classify.response import status_of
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
from celery_resilient.classify.status import by_status

_TRANSIENT_CODES = frozenset(
    {
        "BandwidthLimitExceeded",
        "EC2ThrottledException",
        "LimitExceededException",
        "PriorRequestNotComplete",
        "ProvisionedThroughputExceededException",
        "RequestLimitExceeded",
        "RequestThrottled",
        "RequestThrottledException",
        "RequestTimeout",
        "RequestTimeoutException",
        "SlowDown",
        "ThrottledException",
        "Throttling",
        "ThrottlingException",
        "TooManyRequestsException",
        "TransactionConflictException",
        "TransactionInProgressException",
    }
)


def _client_error(error: BaseException) -> Ruling | None:
    """The code comes first, because throttling is often HTTP 400."""
    code = read(error, "response", "Error", "Code")
    if code in _TRANSIENT_CODES:
        return TRANSIENT.about(code)
    status = status_of(error)
    return None if status is None else by_status(status, also_transient=status >= 500)


_RULES: dict[str, Rule] = {
    "ClientError": _client_error,
    "ReadTimeoutError": TIMEOUT,
    "ConnectionError": NEVER_CONNECTED,
    **dict.fromkeys(
        ("ConnectionClosedError", "ResponseStreamingError", "IncompleteReadError"), CONNECTION_FAILED
    ),
    **dict.fromkeys(("ParamValidationError", "NoRegionError", "PartialCredentialsError"), PERMANENT),
}

FAMILIES = (Family("botocore", ("botocore",), _RULES),)
