"""The OpenAI and Anthropic clients, which share their error classes' names."""

from celery_resilient.classify.attributes import read
from celery_resilient.classify.http_response import status_of
from celery_resilient.classify.http_status import by_api_status, by_hint
from celery_resilient.classify.rules import (
    CONNECTION_FAILED,
    PERMANENT,
    TIMEOUT,
    TRANSIENT,
    Family,
    Match,
    Rule,
)

_CODES = {
    "insufficient_quota": PERMANENT,  # comes as HTTP 429
    # In mid-stream the status is already 200, so the code must decide.
    "overloaded_error": TRANSIENT,
    "rate_limit_error": TRANSIENT,
    "rate_limit_exceeded": TRANSIENT,
    "api_error": TRANSIENT,
    "server_error": TRANSIENT,
    "timeout_error": TIMEOUT,
}
_CODE_PATHS = (("body", "code"), ("body", "type"), ("body", "error", "type"))


def _api_error(error: BaseException) -> Match | None:
    return by_hint(error, "x-should-retry") or _by_code(error) or by_api_status(error)


def _by_code(error: BaseException) -> Match | None:
    for path in _CODE_PATHS:
        code = read(error, *path)
        match = _CODES.get(code) if isinstance(code, str) else None
        if match and (match is PERMANENT or status_of(error) in (None, 200)):
            return match.with_subject(code)
    return None


_RULES: dict[str, Rule] = {
    "APIError": _api_error,
    "APIConnectionError": CONNECTION_FAILED,
    # It is also raised for a connect timeout, in which case the wrapped error is transient.
    "APITimeoutError": TIMEOUT._replace(overridden_by=frozenset({TRANSIENT.verdict})),
}

FAMILIES = (Family("OpenAI", ("openai",), _RULES), Family("Anthropic", ("anthropic",), _RULES))
