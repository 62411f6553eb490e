"""botocore, and so boto3."""

from celery_resilient.classify.attributes import read
from celery_resilient.classify.http_response import status_of
from celery_resilient.classify.http_status import by_status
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

_TRANSIENT_CODES = frozenset(
    {
        "BandwidthLimitExceeded",
        "ConditionalRequestConflict",
        "EC2ThrottledException",
        "LimitExceededException",
        "OperationAborted",
        "PriorRequestNotComplete",
        "ProvisionedThroughputExceededException",
        "ReplicatedWriteConflictException",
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
# An error in mid-stream has no HTTP status. Bedrock starts these codes with a lower-case letter.
_STREAM_CODES = {
    "internalServerException": TRANSIENT,
    "modelStreamErrorException": TRANSIENT,
    "modelTimeoutException": TIMEOUT,
    "serviceUnavailableException": TRANSIENT,
    "throttlingException": TRANSIENT,
}
_TRANSIENT_CANCELLATIONS = frozenset(
    {"ProvisionedThroughputExceeded", "ThrottlingError", "TransactionConflict"}
)


def _client_error(error: BaseException) -> Match | None:
    """Match by error code before HTTP status, because throttling is often HTTP 400."""
    code = read(error, "response", "Error", "Code")
    if code in _TRANSIENT_CODES:
        return TRANSIENT.with_subject(code)
    if code in _STREAM_CODES:
        return _STREAM_CODES[code].with_subject(code)
    # DynamoDB gives a reason for each item of a cancelled transaction, and "None" for an item without fault.
    reasons = {reason.get("Code") for reason in read(error, "response", "CancellationReasons") or ()} - {
        "None"
    }
    if reasons and reasons <= _TRANSIENT_CANCELLATIONS:
        return TRANSIENT.with_subject(min(reasons))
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
