"""gRPC and google-api-core."""

from celery_resilient.classify.attributes import message_contains, read
from celery_resilient.classify.http_response import status_of
from celery_resilient.classify.http_status import by_response, by_status
from celery_resilient.classify.rules import PERMANENT, TIMEOUT, TRANSIENT, Family, Match

_CODES = {
    "UNAVAILABLE": TRANSIENT,
    "ABORTED": TRANSIENT,
    "RESOURCE_EXHAUSTED": TRANSIENT,
    "DEADLINE_EXCEEDED": TIMEOUT,
}
# Google's REST APIs report a rate limit as HTTP 403 with one of these reasons.
_RATE_LIMITS = ("rateLimitExceeded", "userRateLimitExceeded")


def _by_code(name: str) -> Match:
    return _CODES.get(name, PERMANENT).with_subject(f"gRPC {name}")


def _grpc(error: BaseException) -> Match:
    match = _by_code(read(error, "code")().name)
    if match.subject == "gRPC UNAVAILABLE" and message_contains(error, "certificate_verify_failed"):
        return PERMANENT.with_subject("A failed certificate")
    return match


def _api_call(error: BaseException) -> Match | None:
    if callable(read(error, "response", "code")):
        return _grpc(read(error, "response"))
    if (reason := read(error, "errors", 0, "reason")) in _RATE_LIMITS:
        return TRANSIENT.with_subject(reason)
    # Over REST the class follows the HTTP status alone, and the gRPC code is only in the body.
    if status_of(error) == 409 and _rest_status(error) == "ABORTED":
        return _by_code("ABORTED")
    if match := by_response(error):
        return match
    # A 500 that arrives without its response is still a 500, though its class also stands for INTERNAL.
    name = read(error, "grpc_status_code", "name")
    if name and name != "INTERNAL":
        return _by_code(name)
    code = read(error, "code")
    return by_status(int(code)) if code else None


def _rest_status(error: BaseException) -> object:
    try:
        return read(read(error, "response").json(), "error", "status")
    except ValueError:
        return None


FAMILIES = (
    Family("gRPC", ("grpc",), {"RpcError": _grpc}),
    Family("Google API", ("google.api_core",), {"GoogleAPICallError": _api_call}),
)
