"""Stripe."""

from celery_resilient.classify.attributes import read
from celery_resilient.classify.http_status import by_api_status, by_hint
from celery_resilient.classify.rules import CONNECTION_FAILED, PERMANENT, TRANSIENT, Family, Match, Rule


def _api_error(error: BaseException) -> Match | None:
    return by_hint(error, "stripe-should-retry") or _rate_limit(error) or by_api_status(error)


def _rate_limit(error: BaseException) -> Match | None:
    """Older versions of the API report a rate limit as HTTP 400."""
    code = read(error, "json_body", "error", "code")
    return TRANSIENT.with_subject(code) if code == "rate_limit" else None


_RULES: dict[str, Rule] = {
    "StripeError": _api_error,
    "APIConnectionError": CONNECTION_FAILED,
    "SignatureVerificationError": PERMANENT,
}

FAMILIES = (Family("Stripe", ("stripe",), _RULES),)
