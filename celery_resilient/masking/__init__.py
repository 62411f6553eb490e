"""Hide secrets in text and in task arguments before they are shown or logged."""

from celery_resilient.masking.arguments import SEARCHED, SHOWN, Bounds, Masked, Parameters, mask_arguments
from celery_resilient.masking.names import looks_secret
from celery_resilient.masking.text import MASK, looks_like_token, mask_result, mask_text

__all__ = [
    "MASK",
    "SEARCHED",
    "SHOWN",
    "Bounds",
    "Masked",
    "Parameters",
    "looks_like_token",
    "looks_secret",
    "mask_arguments",
    "mask_result",
    "mask_text",
]
