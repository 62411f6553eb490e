"""gRPC and google-api-core."""

from celery_resilient.classify.reading import read, says
from celery_resilient.classify.response import status_of
from celery_resilient.classify.rules import PERMANENT, TIMEOUT, TRANSIENT, Family, Ruling
from celery_resilient.classify.status import by_response, by_status

_CODES = {
    "UNAVAILABLE": TRANSIENT,
    "ABORTED": TRANSIENT,
    "RESOURCE_EXHAUSTED": TRANSIENT,
    "DEADLINE_EXCEEDED": TIMEOUT,
}
# Google's REST APIs report a rate limit as HTTP 403 with one of these reasons.
_RATE_LIMITS = ("rateLimitExceeded", "userRateLimitExceeded")


def _by_code(name: str) -> Ruling:
    return _CODES.get(name, PERMANENT).about(f"gRPC {name}")


def _grpc(error: BaseException) -> Ruling:
    ruling = _by_code(read(error, "code")().name)
    if ruling.subject == "gRPC UNAVAILABLE" and says(error, "certificate_verify_failed"):
        return PERMANENT.about("A failed certificate")
    return ruling


def _api_call(error: BaseException) -> Ruling | None:
    if callable(read(error, "response", "code")):
        return _grpc(read(error, "response"))
    if (reason := read(error, "errors", 0, "reason")) in _RATE_LIMITS:
        return TRANSIENT.about(reason)
    # Over REST the class follows the HTTP status alone, and the gRPC code is only in the body.
    if status_of(error) == 409 and _rest_status(error) == "ABORTED":
        return _by_code("ABORTED")
    if ruling := by_response(error):
        return ruling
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
