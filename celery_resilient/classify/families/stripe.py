"""Stripe."""

from celery_resilient.classify.reading import read
from celery_resilient.classify.rules import CONNECTION_FAILED, PERMANENT, TRANSIENT, Family, Rule, Ruling
from celery_resilient.classify.status import by_api_status, by_hint


def _answer(error: BaseException) -> Ruling | None:
    return by_hint(error, "stripe-should-retry") or _rate_limit(error) or by_api_status(error)


def _rate_limit(error: BaseException) -> Ruling | None:
    """Older versions of the API report a rate limit as HTTP 400."""
    code = read(error, "json_body", "error", "code")
    return TRANSIENT.about(code) if code == "rate_limit" else None


_RULES: dict[str, Rule] = {
    "StripeError": _answer,
    "APIConnectionError": CONNECTION_FAILED,
    "SignatureVerificationError": PERMANENT,
}

FAMILIES = (Family("Stripe", ("stripe",), _RULES),)
