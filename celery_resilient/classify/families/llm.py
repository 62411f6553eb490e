"""The OpenAI and Anthropic clients, which share their error classes' names."""

from celery_resilient.classify.reading import read
from celery_resilient.classify.response import status_of
from celery_resilient.classify.rules import (
    CONNECTION_FAILED,
    PERMANENT,
    TIMEOUT,
    TRANSIENT,
    Family,
    Rule,
    Ruling,
)
from celery_resilient.classify.status import by_api_status, by_hint

_CODES = {
    "insufficient_quota": PERMANENT,  # comes as HTTP 429
    # In mid-stream the status is already 200, so only these tell.
    "overloaded_error": TRANSIENT,
    "rate_limit_error": TRANSIENT,
    "api_error": TRANSIENT,
    "server_error": TRANSIENT,
    "timeout_error": TIMEOUT,
}
_CODE_PATHS = (("body", "code"), ("body", "type"), ("body", "error", "type"))


def _answer(error: BaseException) -> Ruling | None:
    return by_hint(error, "x-should-retry") or _by_code(error) or by_api_status(error)


def _by_code(error: BaseException) -> Ruling | None:
    for path in _CODE_PATHS:
        code = read(error, *path)
        ruling = _CODES.get(code) if isinstance(code, str) else None
        if ruling and (ruling is PERMANENT or status_of(error) in (None, 200)):
            return ruling.about(code)
    return None


_RULES: dict[str, Rule] = {
    "APIError": _answer,
    "APIConnectionError": CONNECTION_FAILED,
    # It stands for a connect timeout too, which the error inside reveals.
    "APITimeoutError": TIMEOUT._replace(yields_to=frozenset({TRANSIENT.verdict})),
}

FAMILIES = (Family("OpenAI", ("openai",), _RULES), Family("Anthropic", ("anthropic",), _RULES))
